"""Takes drafts from any of transformers' `CandidateGenerator`s."""

import copy
import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.generation.candidate_generator import (
    AssistedCandidateGenerator,
    CandidateGenerator,
)

from hf_ahsd.drafts.proposers.predictions import record_predictions
from hf_ahsd.engine.proposer import DraftPass, Proposer
from hf_ahsd.engine.sequence.proposal import Proposal
from hf_ahsd.engine.sequence.row import Row
from hf_ahsd.executor.runners.chain import ChainRunner
from hf_ahsd.executor.tree import ROOT
from hf_ahsd.support.compat import GENERATOR_STATE
from hf_ahsd.support.model_copies import copy_beside_models

# What transformers' own generators remember of the text that they last served.
_TEXT_INPUTS = ("attention_mask", "position_ids", "token_type_ids", "cache", "past_key_values")


class GeneratorProposer(Proposer):
    """A generator follows one text. The first row gets the user's own, and each other a copy.

    Its logits become confidences only under greedy decoding, as it cannot see the row's noise.
    """

    def __init__(
        self,
        generator: CandidateGenerator,
        has_many_rows: bool,
        vocabulary: int,
        device: torch.device,
    ) -> None:
        self._target: ChainRunner | None = None
        self._matches = 0
        forget_text(generator)
        self._unused = [generator]
        self._template = copy_generator(generator) if has_many_rows else None
        self._by_row: dict[Row, Any] = {}
        self._vocabulary = vocabulary
        self._device = device

    def draft_from_states_of(self, target: PreTrainedModel) -> None:
        """Have the target hand over its hidden states, as multi-token prediction needs."""
        self._target = target.inner
        target.overrides = target.inner.overrides = self._unused[0].model_kwargs_overrides

    def propose(self, draft_pass: DraftPass) -> None:
        for proposal in draft_pass.frontiers:
            row = proposal.row
            if row not in self._by_row:
                self._by_row[row] = (self._unused or [copy_generator(self._template)]).pop()
            tokens, logits = self._ask(self._by_row[row], row, proposal.text)
            self.passes, row.draft_passes = self.passes + 1, row.draft_passes + 1
            self._record(proposal, tokens[: proposal.max_depth], logits)

    def observe(self, proposals: Sequence[Proposal]) -> None:
        for proposal in proposals:
            if ROOT in proposal.predictions:
                text, scores = proposal.row.tokens, proposal.scores[None]
                input_ids = torch.tensor([text], device=self._device)
                matches = self._matches = max(len(text) - len(proposal.text) - 1, 0)
                self._by_row[proposal.row].update_candidate_strategy(input_ids, scores, matches)

    def release(self, row: Row) -> None:
        self._by_row.pop(row, None)

    def _ask(
        self, generator: CandidateGenerator, row: Row, text: list[int]
    ) -> tuple[list[int], Tensor | None]:
        """The candidates that the target could write, and their logits if those fit it too."""
        states = {}
        if (target := self._target) is not None:
            states = {
                "model_kwargs": target.inputs_for(row.new_tokens),
                "model_outputs": target.outputs,
                "is_first_iteration": False,  # the prompt's pass takes no candidates
                "n_last_matches": self._matches,
            }
        ids, logits = generator.get_candidates(torch.tensor([text], device=self._device), **states)
        if ids.dim() != 2 or len(ids) != 1 or ids[0, : len(text)].tolist() != text:
            raise ValueError(
                f"{type(generator).__name__}.get_candidates must return `input_ids` with its "
                "candidates appended, as a tensor of one row."
            )
        candidates = ids[0, len(text) :].tolist()
        tokens = list(itertools.takewhile(lambda id: 0 <= id < self._vocabulary, candidates))
        if logits is None or logits.shape != (1, len(candidates), self._vocabulary):
            return tokens, None
        return tokens, logits[0].to(self._device, torch.float32)

    def _record(self, proposal: Proposal, tokens: list[int], logits: Tensor | None) -> None:
        chain = proposal.tree.add_chain(tokens)
        parents = [ROOT, *chain][: len(chain)]
        if (noise := proposal.row.noise) is None:
            if chain and logits is not None:
                record_predictions({proposal: parents}, [logits[: len(chain)]], self._device)
        elif logits is not None and _draws(self._by_row[proposal.row]):
            noise.draw_again(len(proposal.text))
            for token, probabilities in zip(tokens, logits.softmax(-1), strict=False):
                noise.explain(token, probabilities)

        proposal.predictions.setdefault(ROOT, None)
        for token, parent, node in zip(tokens, parents, chain, strict=True):
            # A candidate keeps its confidence only if it is the best that the constraints allow.
            rated = proposal.predictions.get(parent)
            if rated is None or rated.candidates != [node]:
                proposal.predict(parent, [(token, 0.5)])


def _draws(generator: CandidateGenerator) -> bool:
    """Whether its tokens are known to be drawn from its logits.

    Any other's count as certain guesses, which is exact however they came about.
    """
    is_stock = isinstance(generator, AssistedCandidateGenerator)
    return is_stock and bool(generator.generation_config.do_sample)


def forget_text(generator: CandidateGenerator) -> None:
    """transformers builds its generators for one prompt, and here one may serve many."""
    if isinstance(generator, AssistedCandidateGenerator):
        for name in _TEXT_INPUTS:
            getattr(generator, "assistant_kwargs", {}).pop(name, None)
        # `generate` fills this in before it builds a generator, but a user's own config has None.
        generator.main_model_min_length = getattr(generator, "main_model_min_length", 0) or 0
        vars(generator).update({k: v for k, v in GENERATOR_STATE.items() if k in vars(generator)})


def copy_generator(generator: CandidateGenerator) -> Any:
    """A copy with state of its own, but the same models and tokenizers."""
    try:
        return copy_beside_models(generator)
    except (TypeError, RuntimeError, copy.Error) as error:
        raise ValueError(
            f"Each row needs its own copy of the candidate_generator, and this one cannot be "
            f"copied ({error}). Give it `__deepcopy__`, or pass one prompt at a time."
        ) from error
