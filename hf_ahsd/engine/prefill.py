"""Reads long texts chunk by chunk, for the target and the draft, so that no step takes long."""

import time
from collections.abc import Sequence
from typing import NamedTuple

from hf_ahsd.engine.sequence.row import Row
from hf_ahsd.executor.logprobs import Logprobs
from hf_ahsd.executor.runners.base import ModelRunner, PrefillChunk

#: Rows that join the rounds together.
Group = Sequence[Row]

_STEPS_BETWEEN_OLDEST = 4  # or a stream of short prompts would keep a long one from being read
_SMALLEST_SHARE = 4  # of a chunk. A pass for fewer tokens would mostly wait for the weights.
_MOST_SCORED = 256  # tokens in a pass. Each gets a row of logits, so this bounds the memory.


class Reader(NamedTuple):
    runner: ModelRunner
    #: The most tokens of backlog that it reads in one step.
    chunk_size: int


class Prefiller:
    """Short prompts go first. What is left of a text at the end is read in the row's round."""

    def __init__(self, target: Reader, draft: Reader | None = None) -> None:
        self._target, self._draft = target, draft
        self._steps = 0

    def reset(self) -> None:
        self._steps = 0

    def read_chunk(self, groups: Sequence[Group]) -> list[Row]:
        """Returns the rows that are ready for a round. `groups` come in order of arrival."""
        self._steps += 1
        ready = self._read(self._target, {at: list(group) for at, group in enumerate(groups)})
        if self._draft is not None:
            behind = {at: [row for row in groups[at] if row.awaits_draft] for at in ready}
            ready = self._read(self._draft, behind)
        rows = [row for at in sorted(ready) for row in groups[at]]
        for row in rows:
            row.awaits_draft = False
        return rows

    def catch_up_draft(self, row: Row) -> None:
        """Has the draft read a row's text, for a loop that runs the target itself."""
        while self._draft is not None and not self._read(self._draft, {0: [row]}):
            pass

    def _read(self, reader: Reader, groups: dict[int, list[Row]]) -> list[int]:
        """Returns the groups whose backlog fits into this step. The others get what is left."""
        backlogs = {
            row: reader.runner.backlog(row, row.tokens) if row.needs_pass else 0
            for rows in groups.values()
            for row in rows
        }
        totals = {at: sum(backlogs[row] for row in rows) for at, rows in groups.items()}
        is_oldests_turn = self._steps % _STEPS_BETWEEN_OLDEST == 0
        ready: list[int] = []
        waiting: list[Row] = []
        left = reader.chunk_size
        for at in totals if is_oldests_turn else sorted(totals, key=totals.__getitem__):
            # A round gives logits only after a text's last token, and so cannot score a prompt.
            is_unscored = any(row.is_unscored for row in groups[at])
            if totals[at] <= (0 if waiting or is_unscored else left):
                ready.append(at)
                left -= totals[at]
            else:
                waiting += sorted(filter(backlogs.get, groups[at]), key=backlogs.__getitem__)
        if waiting and left * _SMALLEST_SHARE >= reader.chunk_size:
            _prefill(reader.runner, _fill_pass(waiting, backlogs, left))
        return ready


def _fill_pass(rows: list[Row], backlogs: dict[Row, int], room: int) -> dict[Row, int]:
    """The first row's next tokens, and further rows for as long as the padded pass has room."""
    counts = {rows[0]: min(backlogs[rows[0]], room)}
    for row in rows[1:]:
        if max(*counts.values(), backlogs[row]) * (len(counts) + 1) > room:
            break
        counts[row] = backlogs[row]
    return counts


def _prefill(runner: ModelRunner, counts: dict[Row, int]) -> None:
    start = time.perf_counter()
    unscored = {row: count for row, count in counts.items() if row.is_unscored}
    if others := [row for row in counts if row not in unscored]:
        runner.prefill([PrefillChunk(row, row.tokens, counts[row]) for row in others])
    if unscored:
        _score(runner, unscored)
    share = (time.perf_counter() - start) / len(counts)
    for row in counts:
        row.seconds["prefill"] += share


def _score(runner: ModelRunner, counts: dict[Row, int]) -> None:
    most = max(_MOST_SCORED // len(counts), 1)
    starts = [runner.length(row) for row in counts]
    chunks = [PrefillChunk(row, row.tokens, min(count, most)) for row, count in counts.items()]
    for row, start, logits in zip(counts, starts, runner.score(chunks), strict=True):
        assert row.prompt_logprobs is not None
        if start == 0:  # it may have been set aside, and is then read again
            row.prompt_logprobs.clear()
        following = row.tokens[start + 1 : start + 1 + len(logits)]
        row.prompt_logprobs.append(Logprobs.of(logits, following, row.top_logprobs))
