"""How the core lays out the states of a row's recurrent layers, as csrc/recurrent_state.h does."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from hf_ahsd.kernels.binding import check_tensor
from hf_ahsd.kernels.cache_specs import Recurrent
from hf_ahsd.kernels.products import mapped_zeros
from hf_ahsd.kernels.structs import RecurrentLayer
from hf_ahsd.support.arithmetic import ceil_div, round_up

_BAND, _LONGEST_KERNEL = 32, 8


class LayerState(NamedTuple):
    """One recurrent layer's, as transformers has it."""

    #: The convolution's latest, as [channels, kernel size].
    inputs: Tensor
    #: [value heads, key size, value size], or its transpose, unless the layer only convolves.
    matrices: Tensor | None


class RecurrentLayout:
    """A row's state is one flat tensor of fp32, and so is the trace of each of its guesses."""

    def __init__(self, layers: Sequence[Recurrent]) -> None:
        self.layers, self.places = list(layers), (RecurrentLayer * len(layers))()
        self.state_size = self.trace_size = 0
        for at, layer in enumerate(layers):
            if layer.channels < 1 or not 1 <= layer.kernel_size <= _LONGEST_KERNEL:
                raise ValueError(f"The core cannot keep {layer}.")
            self.places[at] = RecurrentLayer(*layer[:6], self.state_size, self.trace_size)
            channels = round_up(layer.channels, _BAND)
            columns = layer.value_heads * round_up(layer.value_size, _BAND)
            keys_and_decays = layer.key_heads * layer.key_size + layer.value_heads
            self.state_size += layer.kernel_size * channels + layer.key_size * columns
            self.trace_size += channels + columns + round_up(keys_and_decays, _BAND)

    def new_state(self) -> Tensor:
        """The state of an empty text."""
        return mapped_zeros([self.state_size // _BAND, _BAND], torch.float32)

    def check(self, state: Tensor) -> Tensor:
        return check_tensor("a state", state, (self.state_size // _BAND, _BAND), [torch.float32])

    def unpack(self, state: Tensor, dtype: torch.dtype) -> list[LayerState]:
        """Copies. The convolution's inputs have been rounded to `dtype`, and so lose nothing."""
        unpacked = []
        for layer, (inputs, bands) in zip(self.layers, self._views(state), strict=True):
            matrices = bands.transpose(1, 2).flatten(2)[..., : layer.value_size].clone()
            matrices = matrices.mT.contiguous() if layer.has_values_first else matrices
            own = inputs.T.to(dtype, copy=True)
            unpacked.append(LayerState(own, matrices if layer.value_heads else None))
        return unpacked

    def pack(self, layers: Sequence[LayerState]) -> Tensor:
        layers = [
            LayerState(
                inputs, matrices.mT if own.has_values_first and matrices is not None else matrices
            )
            for (inputs, matrices), own in zip(layers, self.layers, strict=False)
        ] + list(layers[len(self.layers) :])
        found = [
            (*inputs.shape, *(() if matrices is None else matrices.shape))
            for inputs, matrices in layers
        ]
        wanted = [(*each[:2], *(each[3:6] if each.value_heads else ())) for each in self.layers]
        if found != wanted:
            raise ValueError("The cache that was passed is another model's: its states differ.")
        state = self.new_state()
        for layer, (inputs, bands) in zip(layers, self._views(state), strict=True):
            inputs.copy_(layer.inputs.T)
            if layer.matrices is not None:
                padded = functional.pad(layer.matrices, (0, -layer.matrices.shape[2] % _BAND))
                bands.copy_(padded.unflatten(2, (-1, _BAND)).transpose(1, 2))
        return state

    def _views(self, state: Tensor) -> list[tuple[Tensor, Tensor]]:
        """Each layer's state: [kernel size, channels] and [value heads, bands, key size, band]."""
        views = []
        for layer, place in zip(self.layers, self.places, strict=True):
            own = state[place.state_offset // _BAND :]
            end = layer.kernel_size * ceil_div(layer.channels, _BAND)
            inputs = own[:end].view(layer.kernel_size, -1)[:, : layer.channels]
            shape = torch.Size(
                [layer.value_heads, ceil_div(layer.value_size, _BAND), layer.key_size]
            )
            views.append((inputs, own[end : end + shape.numel()].view(*shape, _BAND)))
        return views


class RowState:
    """A row's state after its committed tokens, and the traces of its guesses."""

    def __init__(self, layout: RecurrentLayout) -> None:
        self.state = layout.new_state()
        self.traces = mapped_zeros([1, layout.trace_size], torch.float32)

    @property
    def room(self) -> int:
        return len(self.traces)

    def reserve(self, guesses: int) -> None:
        if guesses > len(old := self.traces):
            self.traces = mapped_zeros([2 * guesses, old.shape[1]], torch.float32)
            self.traces[: len(old)] = old
