"""Shows rows that advance unevenly to callbacks that expect one whole column at a time."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from hf_ahsd.integration.stopping import Stopping
from hf_ahsd.method.row import Row
from hf_ahsd.models.prompt import Prompt


class Columns:
    def __init__(
        self, prompt: Prompt, rows: Sequence[Row], stopping: Stopping, streamer: Any
    ) -> None:
        self._prompts = prompt.input_ids
        self._rows = rows
        self._stopping = stopping
        self._streamer = streamer
        self.pad_token = prompt.pad_token
        self._columns: list[list[int]] = []
        self._seen = self._prompts
        self._stopped = torch.zeros(len(rows), dtype=torch.bool, device=self._prompts.device)
        wants_scores = prompt.config.return_dict_in_generate and prompt.config.output_scores
        self._scores: tuple[Tensor, ...] | None = () if wants_scores else None

    def sequences(self) -> Tensor:
        return torch.cat([self._prompts, self._prompts.new_tensor(self._columns).T], dim=1)

    def advance(self) -> None:
        """Release every column that all rows have reached."""
        while self._is_ready(at := len(self._columns)):
            column = [
                row.trace[at].token if at < row.new_tokens else self.pad_token for row in self._rows
            ]
            self._columns.append(column)
            if self._stopping.whole_batch:
                self._consult_criteria(column)
            if self._streamer is not None:
                self._streamer.put(torch.tensor(column))

    def _is_ready(self, at: int) -> bool:
        reached = [row for row in self._rows if row.new_tokens > at]
        if not reached or any(row.new_tokens <= at and not row.finished for row in self._rows):
            return False
        # Criteria are owed the target's scores, which a bypassed token gets at its audit.
        waits_for_scores = self._scores is not None and self._stopping.whole_batch
        return not waits_for_scores or all(row.trace[at].audited for row in reached)

    def _consult_criteria(self, column: list[int]) -> None:
        at = len(self._columns) - 1
        self._seen = torch.cat([self._seen, self._seen.new_tensor(column)[:, None]], dim=1)
        if self._scores is not None:
            latest = [
                row.outputs[min(at, len(row.outputs) - 1)] for row in self._rows if row.outputs
            ]
            self._scores += (torch.stack([scores for _, scores in latest]),)
        for criterion in self._stopping.whole_batch:
            self._stopped = self._stopped | criterion(self._seen, self._scores)
        stopped = self._stopped.tolist()
        if self._stopping.pads or all(stopped):
            for row, stop in zip(self._rows, stopped, strict=True):
                if stop and row.new_tokens > at:
                    row.stop_after(at + 1)
