"""The runner for models that follow a custom mask, and so can run trees and ragged rows."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from hf_ahsd.runner.base import ForwardRequest, ModelRunner, Texts
from hf_ahsd.runner.kv.cache import SlotCache
from hf_ahsd.runner.kv.layout import POSITION_SHIFT, Entry, Line, place_tokens
from hf_ahsd.runner.kv.padded import read_cached_row
from hf_ahsd.runner.prompt import Prompt

# Prompts are read in pieces, which bounds the mask and the activations. A CPU's products are at
# full speed well below its figure, where an accelerator needs thousands of tokens.
_CPU_CHUNK, _ACCELERATOR_CHUNK = 512, 4096
_NARROWEST_CHUNK = 64  # for each row, or a large batch would take a pass for every few tokens


class Forward(Protocol):
    """A causal language model that keeps its states in a `SlotCache`."""

    device: torch.device

    def __call__(self, lines: Sequence[Line], cache: SlotCache) -> Sequence[Tensor]:
        """Each line's logits: [its outputs, vocabulary]. The lines come in slot order."""


class SlotRunner(ModelRunner):
    """Gives each row a slot of its own in one cache."""

    def __init__(self, forward: Forward, slots: int, chunk_size: int | None = None) -> None:
        self.cache = SlotCache(slots, for_core=getattr(forward, "is_core", False))
        self.model = forward
        self.device = forward.device
        self._attached: dict[Hashable, dict[Hashable, Tensor]] = {}
        #: Whether idle rows join a pass, since gathering the others' states would cost more.
        self._fills_gaps = False
        on_cpu = forward.device.type == "cpu"
        self._chunk_size = chunk_size or (_CPU_CHUNK if on_cpu else _ACCELERATOR_CHUNK)

    def resume(self, prompt: Prompt, outputs: Any, rows: Mapping[Hashable, int]) -> None:
        mask, positions = prompt.mask, prompt.last_positions().to(self.device)
        audio = getattr(prompt.cache, "cross_attention_cache", None)
        for at, (row, length) in enumerate(rows.items()):
            attached = self._attached[row] = {POSITION_SHIFT: positions[..., at] + 1 - length}
            for index, layer in enumerate(audio.layers if audio else ()):
                attached |= {("k", index): layer.keys[at], ("v", index): layer.values[at]}
            self.load(row, read_cached_row(prompt.cache, at, mask[at]))
        self._fills_gaps = audio is not None

    def admit(self, prompts: Texts) -> None:
        self.cache.longest_prompt = max(len(prompt) for _, prompt in prompts)

    def length(self, row: Hashable) -> int:
        return self.cache.length(row)

    def forward(self, requests: Sequence[ForwardRequest]) -> list[Tensor]:
        entries = []
        for row, text, tree, nodes in requests:
            slot = self.cache.slot(row)
            slot.tree = tree
            entries.append(Entry(slot, text[slot.length :], nodes))
        return self._run(self._read_long_prefixes(entries), wants_logits=True)

    def read_ahead(self, row: Hashable, text: Sequence[int], count: int) -> None:
        slot = self.cache.slot(row)
        if tokens := text[slot.length : -1][:count]:
            self._run(self._read_long_prefixes([Entry(slot, tokens, ())]), wants_logits=False)

    def commit_accepted(self, texts: Texts) -> None:
        self.cache.commit_accepted(texts)

    def export(self, row: Hashable) -> list[Tensor]:
        """A copy of the row's committed keys and values by layer, each [heads, length, dim]."""
        return self.cache.export(row)

    def load(self, row: Hashable, states: Sequence[Tensor]) -> None:
        """Start a row from states in the form that `export` returns."""
        self.cache.load(row, states)
        for name, value in self._attached.get(row, {}).items():
            self.cache.attach(row, name, value)

    def release(self, row: Hashable) -> None:
        self.cache.release(row)

    def _read_long_prefixes(self, entries: list[Entry]) -> list[Entry]:
        """Read committed tokens, piece by piece, until what is left fits one pass."""
        width = max(self._chunk_size // len(entries), min(self._chunk_size, _NARROWEST_CHUNK))
        while (longest := max(len(entry.committed) for entry in entries)) > width:
            left = longest - longest // -(-longest // width)  # pieces of equal size
            pieces = [
                Entry(slot, committed[:-left], ())
                for slot, committed, _ in entries
                if len(committed) > left
            ]
            self._run(pieces, wants_logits=False)
            entries = [entry._replace(committed=entry.committed[-left:]) for entry in entries]
        return entries

    def _run(self, entries: Sequence[Entry], wants_logits: bool) -> list[Tensor]:
        idle = self.cache.between([each.slot for each in entries]) if self._fills_gaps else []
        members = [*entries, *(Entry(slot, (), ()) for slot in idle)]
        ordered = sorted(members, key=lambda entry: entry.slot.index)
        lines = [place_tokens(entry, wants_logits) for entry in ordered]
        self.passes += 1
        logits = self.model(lines, self.cache)
        by_slot = {line.slot.index: each for line, each in zip(lines, logits, strict=True)}
        return [by_slot[entry.slot.index] for entry in entries]


class SelfDraftRunner(SlotRunner):
    """For a copy whose states are the target's but for rounding, so that it reads no prompt."""

    follows_target = True

    def __init__(self, forward: Forward, slots: int, target: SlotRunner) -> None:
        super().__init__(forward, slots)
        self._target = target

    def length(self, row: Hashable) -> int:
        return super().length(row) or self._target.length(row)

    def forward(self, requests: Sequence[ForwardRequest]) -> list[Tensor]:
        for row in (request.row for request in requests if not self.cache.length(request.row)):
            self.load(row, self._target.export(row))
        return super().forward(requests)
