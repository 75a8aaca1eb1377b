"""The target's hidden states at some of its layers, which is what a draft head reads."""

import contextlib
import functools
import threading
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from hf_ahsd.support.compat import forward_hooks
from hf_ahsd.support.model_copies import shallow_copy


class FeatureStore(Protocol):
    """Where a target's passes leave their features."""

    def first_feature(self, row: Hashable) -> int:
        """The row's first position with features. States that came from elsewhere have none."""

    def read_features(self, row: Hashable, start: int, end: int) -> list[Tensor]:
        """Views of a row's features at these positions, which join to [end - start, size]."""


class FeatureTap:
    """Catches the inputs of some layers while a model's own forward runs."""

    def __init__(self, model: PreTrainedModel, layers: Sequence[int]) -> None:
        stack = _layers_of(model)
        # A layer's input is the output of the one before it, unless it is the first.
        self._taps = [(stack[max(index - 1, 0)], index > 0) for index in layers]
        self._caught: list[list[Tensor]] = [[] for _ in layers]

    @classmethod
    def on_copy(cls, model: PreTrainedModel, layers: Sequence[int]) -> tuple[Any, "FeatureTap"]:
        """A shallow copy that is always listened to, as a compiled pass needs, and its tap."""
        copied = shallow_copy(model, set(_layers_of(model)).__contains__)
        tap = cls(copied, layers)
        for at, (layer, _) in enumerate(tap._taps):
            # torch would compile again for each new number that registering gives a hook.
            forward_hooks(layer)[0][-1 - at] = functools.partial(tap._note, at)
        return copied, tap

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        thread = threading.get_ident()

        def note(*call: Any) -> None:
            if threading.get_ident() == thread:  # the layer may be the user's own, and be shared
                self._note(*call)

        self.forget()
        with contextlib.ExitStack() as hooks:
            for at, (layer, _) in enumerate(self._taps):
                hooks.enter_context(layer.register_forward_hook(functools.partial(note, at)))
            yield

    def forget(self) -> None:
        self._caught = [[] for _ in self._taps]

    def take(self, device: torch.device) -> Tensor:
        """[rows, tokens, layers * hidden], for all the passes that it has last listened to."""
        by_pass = list(zip(*self._caught, strict=True))
        self.forget()
        passes = [torch.cat([each.to(device) for each in layers], -1) for layers in by_pass]
        return torch.cat(passes, 1) if passes[1:] else passes[0]

    def _note(self, at: int, layer: nn.Module, inputs: Any, output: Any) -> None:
        value = output if self._taps[at][1] else inputs
        self._caught[at].append(value[0] if isinstance(value, tuple) else value)


def _layers_of(model: PreTrainedModel) -> nn.ModuleList:
    count = model.config.get_text_config(decoder=True).num_hidden_layers
    parts = model.get_decoder().modules()
    return next(each for each in parts if isinstance(each, nn.ModuleList) and len(each) >= count)


class ColumnFeatures:
    """The features of a batch in the model's own cache, whose rows all share their columns."""

    def __init__(self, model: PreTrainedModel, layers: Sequence[int], device: torch.device) -> None:
        self._tap, self._device = FeatureTap(model, layers), device
        #: Each row's index in the batch, and the column of its first token. That may be negative.
        self._places: dict[Hashable, tuple[int, int]] = {}
        self._prompt_columns = 0
        self._columns: Tensor

    @contextlib.contextmanager
    def keeping_prompts(self, lengths: Mapping[Hashable, int]) -> Iterator[None]:
        with self._tap.listening():
            yield
        self._columns = self._tap.take(self._device)
        self._prompt_columns = self._columns.shape[1]
        for index, (row, length) in enumerate(lengths.items()):
            self._places[row] = index, self._prompt_columns - length

    @contextlib.contextmanager
    def keeping_pass(self, start: int) -> Iterator[None]:
        """`start` is the pass's first column after the prompts."""
        with self._tap.listening():
            yield
        new, start = self._tap.take(self._device), self._prompt_columns + start
        end = start + new.shape[1]
        if end > self._columns.shape[1]:
            room = end + end // 4 - self._columns.shape[1]
            self._columns = nn.functional.pad(self._columns, (0, 0, 0, room))
        self._columns[:, start:end] = new

    def first_feature(self, row: Hashable) -> int:
        return max(-self._places[row][1], 0) if self._places else 0

    def read_features(self, row: Hashable, start: int, end: int) -> list[Tensor]:
        index, first_column = self._places[row]
        return [self._columns[index, first_column + start : first_column + end]]
