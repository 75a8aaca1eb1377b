"""The engine's own proposer, in the form of a `CandidateGenerator`."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, cast

import torch
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessor, PreTrainedModel
from transformers.generation.candidate_generator import CandidateGenerator

from hf_ahsd.config import DEFAULT_MAX_CHAIN, AHSDConfig
from hf_ahsd.drafts.sources.resolve import resolve_source
from hf_ahsd.engine.params import RowInput, SamplingParams
from hf_ahsd.engine.rows import build_rows
from hf_ahsd.engine.sampling.processors import is_stateless
from hf_ahsd.engine.sequence.proposal import DraftPrediction, Proposal
from hf_ahsd.engine.sequence.row import Row
from hf_ahsd.engine.speculator import Speculator
from hf_ahsd.executor.model.info import model_info
from hf_ahsd.executor.tree import ROOT
from hf_ahsd.frontend.call import draw_seed
from hf_ahsd.frontend.planning.plan import ExecutionPlan
from hf_ahsd.frontend.planning.settings import Settings, check_draft
from hf_ahsd.frontend.planning.toy_models import with_toy_defaults
from hf_ahsd.frontend.spec import spec_for
from hf_ahsd.stats import TokenTrace
from hf_ahsd.support.tokens import as_token_set


class AHSDCandidateGenerator(CandidateGenerator):
    """Drafts with `assistant_model`, on the lean path and in blocks sized by confidence and cost.

    As `candidate_generator=`, it is the engine's proposer: the whole method runs, with the call's
    own settings and processors. Any other loop gets chains from `get_candidates` and verifies them
    itself. That loop's prepared `generation_config` and `logits_processor` are then needed.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        assistant_model: object,
        generation_config: GenerationConfig | None = None,
        logits_processor: Sequence[LogitsProcessor] = (),
    ) -> None:
        check_draft(assistant_model)
        self.assistant_model = assistant_model
        self.generation_config = generation_config or GenerationConfig()
        self.num_drafting_tokens = self.generation_config.num_assistant_tokens or DEFAULT_MAX_CHAIN
        self._model = model
        # The draft must not advance a processor's state. Leaving one out costs only acceptance.
        self._processors = [processor for processor in logits_processor if is_stateless(processor)]
        self._proposal: Proposal | None = None
        self._speculator: Speculator

    @property
    def is_engines_own(self) -> bool:
        """Whether the engine can run the draft in its place, since no subclass drafts otherwise."""
        return (
            getattr(self.get_candidates, "__func__", None) is AHSDCandidateGenerator.get_candidates
        )

    @torch.no_grad()
    def get_candidates(self, input_ids: Tensor, **kwargs: Any) -> tuple[Tensor, Tensor | None]:
        """The text with the candidates appended, and under sampling their logits."""
        if len(input_ids) != 1:
            raise ValueError("get_candidates takes one row. For more, use `candidate_generator=`.")
        text = input_ids[0].tolist()
        row = self._catch_up(input_ids, text)
        depth = min(self.num_drafting_tokens, row.remaining - 1)
        proposal = self._proposal = Proposal(row, text, depth)
        self._speculator.prefiller.catch_up_draft(row)
        if row.noise is not None:  # the caller's loop takes each candidate for a fresh draw
            row.noise.draw_again(len(text))
        list(self._speculator.draft([proposal]))

        chain, logits = proposal.block, None
        if row.noise is not None and (draws := list(_draws(proposal))):
            chain = [prediction.candidates[0] for prediction in draws]
            logits = torch.stack([cast(Tensor, prediction.scores) for prediction in draws])[None]
        tokens = input_ids.new_tensor([[proposal.tree.tokens[node] for node in chain]])
        return torch.cat([input_ids, tokens], dim=1), logits

    def update_candidate_strategy(
        self, input_ids: Tensor, scores: Tensor, num_matches: int
    ) -> None:
        """Learn from the target's verdicts how far to draft next time."""
        if (proposal := self._proposal) is None:
            return
        tree, node = proposal.tree, ROOT
        for token in input_ids[0, len(proposal.text) :].tolist():
            proposal.judge_free_guesses(node, token)
            if (prediction := proposal.predictions.get(node)) is not None:
                [guess] = prediction.candidates
                proposal.row.estimator.observe(
                    tree.probabilities[guess], tree.tokens[guess] == token
                )
            if (child := tree.child(node, token)) is None:
                return
            node = child

    def _catch_up(self, input_ids: Tensor, text: list[int]) -> Row:
        """The row for this text: the last one if the text continues it, or else a new one."""
        last = self._proposal
        if last and len(last.text) < len(text) and last.text == text[: len(last.text)]:
            for token in text[len(last.text) :]:
                last.row.commit(TokenTrace(token, "decoded", None, 1.0))
            last.row.finished = False  # where the text ends is for the caller's loop to say
            self._speculator.proposer.observe([last])
            return last.row

        config = self.generation_config
        exact = AHSDConfig(max_divergence=0, siblings=False, recycle=False)
        settings = with_toy_defaults(
            self._model, Settings(exact, resolve_source(self.assistant_model))
        )
        plan = ExecutionPlan(self._model, settings, config, input_ids.device)
        info, self._speculator = model_info(self._model), spec_for(plan).build()
        sampling = SamplingParams(
            max_new_tokens=int(min(config.max_length or math.inf, info.context + 1)) - len(text),
            end_tokens=as_token_set(config.eos_token_id),
            do_sample=bool(config.do_sample),
            processors=self._processors,
        )
        inputs = [RowInput(text, draw_seed() if config.do_sample else 0)]
        [row] = build_rows(inputs, sampling, plan.speculation, input_ids, info.vocabulary)
        self._speculator.proposer.admit([row])
        return row


def _draws(proposal: Proposal) -> Iterator[DraftPrediction]:
    """All that the draft has drawn in a row. To drop an unlikely one would bias the samples."""
    node = ROOT
    while (prediction := proposal.predictions.get(node)) and prediction.scores is not None:
        yield prediction
        node = prediction.candidates[0]
