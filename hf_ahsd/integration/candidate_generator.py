"""The engine's drafter, for transformers' own assisted loop."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers.generation.candidate_generator import CandidateGenerator

from hf_ahsd.config import DEFAULT_MAX_BLOCK, AHSDConfig
from hf_ahsd.integration.assembly import build_drafter, draw_seed, prior
from hf_ahsd.integration.processors import RowScorer, is_stateless
from hf_ahsd.integration.settings import Settings
from hf_ahsd.integration.stopping import as_token_set
from hf_ahsd.method.controller import Controller
from hf_ahsd.method.proposal import Proposal
from hf_ahsd.method.row import Row
from hf_ahsd.models.traits import read_traits
from hf_ahsd.stats import TokenTrace


class AHSDCandidateGenerator(CandidateGenerator):
    """Proposes chains sized by confidence and cost, on the lean draft path, for one call.

    transformers verifies every token, so nothing is bypassed or relaxed. `generation_config` and
    `logits_processor` are the ones that `generate` has prepared.
    """

    def __init__(
        self,
        model: Any,
        assistant_model: Any,
        generation_config: Any,
        logits_processor: Sequence[Any] = (),
    ) -> None:
        self.num_drafting_tokens = generation_config.num_assistant_tokens or DEFAULT_MAX_BLOCK
        self._model = model
        self._settings = Settings(AHSDConfig(max_divergence=0, siblings=False), assistant_model)
        self._sampling = bool(generation_config.do_sample)
        self._max_length = min(
            generation_config.max_length or math.inf, read_traits(model).context + 1
        )
        self._end_tokens = as_token_set(generation_config.eos_token_id)
        # The draft must not advance a processor's state. Leaving one out costs only acceptance.
        self._processors = [processor for processor in logits_processor if is_stateless(processor)]
        self._proposal: Proposal | None = None

    def get_candidates(self, input_ids: Tensor, **kwargs: Any) -> tuple[Any, Any]:
        """The text with the candidates appended, and under sampling their logits."""
        if len(input_ids) != 1:
            raise ValueError(
                "AHSDCandidateGenerator takes one row. For batches use hf_ahsd.enable."
            )
        text = input_ids[0].tolist()
        row = self._catch_up(input_ids, text)
        depth = min(self.num_drafting_tokens, row.remaining - 1)
        proposal = self._proposal = Proposal(row, text, depth)
        with torch.no_grad():
            self._drafter.propose([proposal], on_bypass=lambda: None)

        chain = max(proposal.pending, key=len, default=())
        candidates = torch.cat([input_ids, input_ids.new_tensor([chain])], dim=1)
        readings = [proposal.readings[chain[:at]] for at in range(len(chain))]
        drawn = [each.distribution.log() for each in readings if each.distribution is not None]
        return candidates, torch.stack(drawn)[None] if drawn else None

    def update_candidate_strategy(
        self, input_ids: Tensor, scores: Tensor, num_matches: int
    ) -> None:
        """Feed the target's verdicts to the calibration that sizes the next block."""
        if (proposal := self._proposal) is None:
            return
        new = tuple(input_ids[0, len(proposal.text) :].tolist())
        for at, token in enumerate(new):
            if (reading := proposal.readings.get(new[:at])) is not None:
                first, confidence = reading.choices[0]
                proposal.row.controller.calibration.observe(confidence, float(first == token))

    def _catch_up(self, input_ids: Tensor, text: list[int]) -> Row:
        """The row for this text: the last one if the text continues it, or else a new one."""
        row = self._proposal.row if self._proposal else None
        if (
            row is not None
            and len(row.tokens) < len(text)
            and row.tokens == text[: len(row.tokens)]
        ):
            for token in text[len(row.tokens) :]:
                row.commit(TokenTrace(token, "decoded", None, 1.0))
            return row

        settings, device = self._settings, input_ids.device
        self._drafter = build_drafter(self._model, settings, 1, self._sampling, device)
        controller = Controller(settings.config, prior(settings, self._sampling))
        row = Row(
            list(text), int(self._max_length) - len(text), controller, end_tokens=self._end_tokens
        )
        if self._processors:
            row.scorer = RowScorer(self._processors, input_ids, 0, len(text), [row.trace])
        if self._sampling:
            row.generator = torch.Generator(device).manual_seed(draw_seed())
        return row
