"""Lets a draft read only the start and the end of a long prompt. Lookup still quotes the rest."""

from collections.abc import Hashable, Sequence

from torch import Tensor

from hf_ahsd.executor.runners.base import ForwardRequest, ModelRunner, NewRow, PrefillChunk, Texts

# In tokens. A summary draws most on the start of a text, and a question stands at its end.
_START, _SHORTEST_END = 256, 128
# The gap grows in steps, so that a chat's next turn, or another question about a document, mostly
# has the same one and finds its start in the prefix cache.
_GAP_STEP = 128


def gap_in(prompt_length: int) -> int:
    return max(prompt_length - _START - _SHORTEST_END, 0) // _GAP_STEP * _GAP_STEP


class AbridgedRunner(ModelRunner):
    """Takes whole texts. The tokens that it leaves out count as read."""

    def __init__(self, draft: ModelRunner) -> None:
        self._draft = draft
        self._gaps: dict[Hashable, int] = {}

    def admit(self, rows: Sequence[NewRow]) -> None:
        self._gaps |= {each.row: gap_in(len(each.prompt)) for each in rows}
        self._draft.admit([x._replace(prompt=self._abridged(x.row, x.prompt)) for x in rows])

    def length(self, row: Hashable) -> int:
        return self._draft.length(row) + self.skipped(row)

    def skipped(self, row: Hashable) -> int:
        return self._gaps[row]

    def backlog(self, row: Hashable, text: Sequence[int]) -> int:
        return self._draft.backlog(row, self._abridged(row, text))

    def prefill(self, chunks: Sequence[PrefillChunk]) -> None:
        self._draft.prefill([x._replace(text=self._abridged(x.row, x.text)) for x in chunks])
        self.passes = self._draft.passes

    def forward(self, requests: Sequence[ForwardRequest]) -> list[Tensor]:
        logits = self._draft.forward(
            [x._replace(text=self._abridged(x.row, x.text)) for x in requests]
        )
        self.passes = self._draft.passes
        return logits

    def commit_accepted(self, texts: Texts) -> None:
        self._draft.commit_accepted((row, self._abridged(row, text)) for row, text in texts)

    def release(self, row: Hashable) -> None:
        self._gaps.pop(row, None)
        self._draft.release(row)

    def _abridged(self, row: Hashable, text: Sequence[int]) -> Sequence[int]:
        gap = self._gaps.get(row)
        return [*text[:_START], *text[_START + gap :]] if gap else text
