"""Calls logits processors that keep state for a whole batch, in order."""

from collections.abc import Sequence

import torch
from torch import Tensor
from transformers import LogitsProcessorList

from hf_ahsd.engine.sampling.background_grammar import BackgroundGrammar
from hf_ahsd.engine.sampling.processors import Processor
from hf_ahsd.engine.sequence.grammar import find_guides
from hf_ahsd.engine.sequence.row import Row
from hf_ahsd.support.devices import upload_ids


class RequestLockstep:
    """A `LockstepGroup` of all the rows of one request."""

    def __init__(
        self, processors: Sequence[Processor], prompts: Tensor, rows: Sequence[Row]
    ) -> None:
        """`prompts` is the padded batch."""
        self.rows = rows
        for row in rows:
            row.lockstep = self
        self._processors = LogitsProcessorList(processors)
        self._ids = prompts
        self._prompt_lengths = [len(row.tokens) for row in rows]
        self._grammars = [each for each in processors if isinstance(each, BackgroundGrammar)]
        for grammar in self._grammars:
            rows[0].guide = grammar.guide(self._prompt_lengths[0])
        self._look_for_grammar()

    def is_ready(self) -> bool:
        row, start = self.rows[0], self._prompt_lengths[0]
        return row.finished or all(each.is_ready(row.tokens[start:]) for each in self._grammars)

    def process(self, logits: Tensor) -> Tensor:
        if self.rows[0].new_tokens:
            column = upload_ids([row.tokens[-1:] for row in self.rows], self._ids.device)
            self._ids = torch.cat([self._ids, column], 1)
        scores: Tensor = self._processors(self._ids, logits)
        if not self.rows[0].new_tokens:  # many make their matchers in their first call
            self._look_for_grammar()
        return scores

    def _look_for_grammar(self) -> None:
        if self.rows[0].guide is None:
            guides = find_guides(self._processors, self._prompt_lengths)
            for row, guide in zip(self.rows, guides, strict=False):
                row.guide = guide
