"""The runner for models that follow a custom mask, and so can run trees and ragged rows."""

import functools
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor
from transformers.utils import ModelOutput

from hf_ahsd.executor.kv.cache import POSITION_SHIFT, KVCache, States
from hf_ahsd.executor.kv.layout import Entry, Line, place_tokens
from hf_ahsd.executor.kv.padded import read_cached_row
from hf_ahsd.executor.prompt import Prompt
from hf_ahsd.executor.runners.base import ForwardRequest, ModelRunner, NewRow, PrefillChunk, Texts
from hf_ahsd.kernels.cache_specs import Features

_EXPORT_CHUNK = 512


class Forward(Protocol):
    """A causal language model that keeps its states in a cache of its own making."""

    device: torch.device

    def new_cache(self, slots: int, features: Features | None) -> KVCache[Any]: ...

    def __call__(self, lines: Sequence[Line], cache: Any) -> Sequence[Tensor]:
        """Each line's logits: [its outputs, vocabulary]. The lines come in slot order."""


class SlotRunner(ModelRunner):
    """Gives each row a slot of its own in one cache."""

    def __init__(self, forward: Forward, slots: int, features: Features | None = None) -> None:
        self.model = forward
        self.device = forward.device
        #: Up to this length, layers with a window keep all of a row's states.
        self.keeps_all_up_to = 0
        self._slots, self._features = slots, features
        self._keeping_all: set[Hashable] = set()
        self._restart_points: defaultdict[Hashable, set[int]] = defaultdict(set)
        self._adapters: dict[Hashable, str | None] = {}
        self._expected = 0, 0
        #: Whether idle rows join a pass, since gathering the others' states would cost more.
        self._fills_gaps = False

    @functools.cached_property
    def cache(self) -> KVCache[Any]:
        """The cache, made on first use, since a draft that is too costly is never set up."""
        cache = self.model.new_cache(self._slots, self._features)
        cache.expect(*self._expected)
        return cache

    def resume(self, prompt: Prompt, outputs: ModelOutput, rows: Mapping[Hashable, int]) -> None:
        mask, positions = prompt.mask, prompt.last_positions().to(self.device)
        audio = getattr(prompt.cache, "cross_attention_cache", None)
        for at, (row, length) in enumerate(rows.items()):
            self.cache.load(row, read_cached_row(prompt.cache, at, mask[at]))
            self.cache.attach(row, POSITION_SHIFT, positions[..., at] + 1 - length)
            for index, layer in enumerate(audio.layers if audio else ()):
                self.cache.attach(row, ("k", index), layer.keys[at])
                self.cache.attach(row, ("v", index), layer.values[at])
        self._fills_gaps = audio is not None

    def admit(self, rows: Sequence[NewRow]) -> None:
        for each in rows:
            if each.adapter is not None and not getattr(self.model, "picks_adapters", False):
                raise RuntimeError("A row has its own adapter, and the model has left the core.")
            self._adapters[each.row] = each.adapter
            if each.keeps_all_states:
                self._keeping_all.add(each.row)
                self._restart_points[each.row].add(len(each.prompt) - 1)
        self._expected = len(rows), max(len(each.prompt) for each in rows)
        if self._has_cache:
            self.cache.expect(*self._expected)

    def length(self, row: Hashable) -> int:
        return self._cached_length(row)

    def backlog(self, row: Hashable, text: Sequence[int]) -> int:
        return max(len(text) - 1 - self.length(row), 0)

    def prefill(self, chunks: Sequence[PrefillChunk]) -> None:
        if entries := [each for each in map(self._entry_for, chunks) if each.committed]:
            self._run(entries)

    def score(self, chunks: Sequence[PrefillChunk]) -> list[Tensor]:
        entries = map(self._entry_for, chunks)
        return self._run([each._replace(outputs=len(each.committed)) for each in entries])

    def forward(self, requests: Sequence[ForwardRequest]) -> list[Tensor]:
        entries = []
        for row, text, tree, nodes in requests:
            slot = self.cache.slot(row)
            slot.tree, unread = tree, text[slot.length :]
            entries.append(Entry(slot, unread, nodes, outputs=bool(unread) + len(nodes)))
        return self._run(entries)

    def commit_accepted(self, texts: Texts) -> None:
        if self._has_cache:
            self.cache.commit_accepted(texts)

    def export(self, row: Hashable, text: Sequence[int]) -> States:
        """The states of all the text but its last token, which may take a pass to get back."""
        self.commit_accepted([(row, text)])
        while self.backlog(row, text):
            self.prefill([PrefillChunk(row, text, _EXPORT_CHUNK)])
        return self.cache.export(row)

    def release(self, row: Hashable) -> None:
        self._keeping_all.discard(row)
        self._adapters.pop(row, None)
        self._restart_points.pop(row, None)
        if self._has_cache:
            self.cache.release(row)

    @property
    def _has_cache(self) -> bool:
        return "cache" in vars(self)

    def _cached_length(self, row: Hashable) -> int:
        return self.cache.length(row) if self._has_cache else 0

    def _entry_for(self, chunk: PrefillChunk) -> Entry:
        slot = self.cache.slot(chunk.row)
        end = min(slot.length + chunk.size, len(chunk.text) - 1)
        return Entry(slot, chunk.text[slot.length : end], ())

    def _run(self, entries: Sequence[Entry]) -> list[Tensor]:
        for slot, *_ in entries:
            slot.restart_points = self._restart_points[slot.row]
            slot.adapter = self._adapters.get(slot.row)
            if slot.length > self.keeps_all_up_to and slot.row not in self._keeping_all:
                self.cache.slide(slot.row)
        idle = self.cache.between([each.slot for each in entries]) if self._fills_gaps else []
        members = [*entries, *(Entry(slot, (), ()) for slot in idle)]
        ordered = sorted(members, key=lambda entry: entry.slot.index)
        lines = [place_tokens(entry) for entry in ordered]
        self.passes += 1
        logits = self.model(lines, self.cache)
        by_slot = {line.slot: each for line, each in zip(lines, logits, strict=True)}
        return [by_slot[entry.slot] for entry in entries]


class SelfDraftRunner(SlotRunner):
    """Runs a copy of the target, which starts from the target's states and reads no prompt."""

    follows_target = True

    def __init__(self, forward: Forward, slots: int, target: SlotRunner) -> None:
        super().__init__(forward, slots)
        self._target = target

    def length(self, row: Hashable) -> int:
        return self._cached_length(row) or self._target.length(row)

    def forward(self, requests: Sequence[ForwardRequest]) -> list[Tensor]:
        for row in (request.row for request in requests if not self._cached_length(request.row)):
            self.cache.load(row, self._target.cache.export(row))
        return super().forward(requests)
