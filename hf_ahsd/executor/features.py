"""The target's hidden states at some of its layers, which is what a draft head reads."""

import contextlib
import functools
import threading
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel


class FeatureStore(Protocol):
    """Where a target's passes leave their features."""

    def first_feature(self, row: Hashable) -> int:
        """The row's first position with features. States that came from elsewhere have none."""

    def read_features(self, row: Hashable, start: int, end: int) -> list[Tensor]:
        """Views of a row's features at these positions, which join to [end - start, size]."""


class FeatureTap:
    """Catches the inputs of some layers while a model's own forward runs."""

    def __init__(self, model: PreTrainedModel, layers: Sequence[int]) -> None:
        count = model.config.get_text_config(decoder=True).num_hidden_layers
        parts = model.get_decoder().modules()
        stack = next(
            each for each in parts if isinstance(each, nn.ModuleList) and len(each) >= count
        )
        # A layer's input is the output of the one before it, unless it is the first.
        self._taps = [(stack[max(index - 1, 0)], index > 0) for index in layers]
        self._caught: list[list[Tensor]] = []

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        thread = threading.get_ident()

        def note(caught: list[Tensor], is_output: bool, _: Any, inputs: Any, output: Any) -> None:
            if threading.get_ident() == thread:  # the layer may be the user's own, and be shared
                value = output if is_output else inputs
                caught.append(value[0] if isinstance(value, tuple) else value)

        self._caught = [[] for _ in self._taps]
        with contextlib.ExitStack() as hooks:
            for (layer, is_output), caught in zip(self._taps, self._caught, strict=True):
                hook = functools.partial(note, caught, is_output)
                hooks.enter_context(layer.register_forward_hook(hook))
            yield

    def take(self, device: torch.device) -> Tensor:
        """[rows, tokens, layers * hidden], for all the passes that it has last listened to."""
        by_pass, self._caught = zip(*self._caught, strict=True), []
        passes = [torch.cat([each.to(device) for each in layers], -1) for layers in by_pass]
        return torch.cat(passes, 1) if passes[1:] else passes[0]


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
