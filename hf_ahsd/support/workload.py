"""The matrices that a pass multiplies by, however the model stores them."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from torch import Tensor, nn
from transformers import PreTrainedModel

from hf_ahsd.support.compat import (
    DYNAMIC_INT8_WEIGHTS,
    own_buffers,
    own_parameters,
    submodules,
    unsaved_buffers,
)
from hf_ahsd.support.model_kinds import is_multimodal

#: The fixed cost of a call weighs more on a small matrix, so each size is timed on its own. A
#: "huge" one hides that cost, as a whole pass in the core does.
Size = Literal["small", "large", "huge"]

_LARGE_FROM = 3_000_000  # weights; halfway between the two timed shapes on a log scale
_EXPERT_COUNTS = ("num_local_experts", "num_experts", "n_routed_experts")
_ACTIVE_COUNTS = ("num_experts_per_tok", "top_k_experts")
_PACKED_DATA = ("qweight", "weight_packed", "weight")  # where quantizers put their weights


class Matrices(NamedTuple):
    """Matrices that are stored and used alike."""

    weights: int
    bytes: int
    #: "float", "dynamic int8", or the name of one of the core's formats.
    storage: str = "float"
    number: int = 1
    #: The share of them that one token goes through: below 1 for experts.
    share: float = 1.0


@dataclass(frozen=True)
class Workload:
    matrices: list[Matrices]

    @classmethod
    def of(cls, model: PreTrainedModel) -> "Workload":
        config = model.config.get_text_config(decoder=True)
        experts = next(filter(None, (getattr(config, n, None) for n in _EXPERT_COUNTS)), 0)
        active = next(filter(None, (getattr(config, n, None) for n in _ACTIVE_COUNTS)), experts)
        is_sparse = type(experts) is type(active) is int and active < experts
        share = active / experts if is_sparse else 1.0
        return cls.of_parts(_decoding_parts(model), share)

    @classmethod
    def of_parts(cls, parts: Iterable[nn.Module | None], expert_share: float = 1.0) -> "Workload":
        found = (_matrices(part, expert_share, False) for part in parts if part is not None)
        return cls(list(itertools.chain.from_iterable(found)))

    def __add__(self, other: "Workload") -> "Workload":
        return Workload(self.matrices + other.matrices)

    def cut_to(self, share: float) -> "Workload":
        """The work on only this share of each matrix."""
        return Workload(
            [
                each._replace(weights=int(share * each.weights), bytes=int(share * each.bytes))
                for each in self.matrices
            ]
        )

    @property
    def weights(self) -> int:
        return sum(each.weights for each in self.matrices)

    @property
    def bytes(self) -> int:
        return sum(each.bytes for each in self.matrices)

    @property
    def size(self) -> Size:
        return size_of(self.weights / max(sum(each.number for each in self.matrices), 1))


def size_of(weights_per_matrix: float) -> Size:
    return "large" if weights_per_matrix >= _LARGE_FROM else "small"


def _decoding_parts(model: PreTrainedModel) -> list[nn.Module]:
    """The modules that a pass runs, without the encoders, which read only the prompt."""
    if not (model.config.is_encoder_decoder or is_multimodal(model)):
        return [model]
    decoder, head = model.get_decoder(), model.get_output_embeddings()
    return [decoder] if head is None or head in decoder.modules() else [decoder, head]


def _matrices(module: nn.Module, expert_share: float, is_expert: bool) -> Iterator[Matrices]:
    share = expert_share if is_expert else 1.0
    if (whole := _as_one_matrix(module)) is not None:
        yield whole._replace(share=share)
        return
    if not isinstance(module, nn.Embedding):
        # Buffers that are not saved are masks and tables of positions.
        saved = (v for k, v in own_buffers(module).items() if k not in unsaved_buffers(module))
        for tensor in (*module.parameters(recurse=False), *saved):
            if tensor is not None and tensor.dim() > 1:
                count = len(tensor) if is_expert and tensor.dim() == 3 else 1
                yield Matrices(tensor.numel(), _stored_bytes(tensor), "float", count, share)
    for name, child in module.named_children():
        yield from _matrices(child, expert_share, is_expert or name == "experts")


def _as_one_matrix(layer: Any) -> Matrices | None:
    """A linear layer whose tensors do not show its true shape."""
    state = vars(layer)
    if hasattr(own := state.get("quantized"), "panels") and not isinstance(layer, nn.Embedding):
        return Matrices(own.shape.numel(), own.panels.nbytes, own.format)
    if not (state.get("in_features") and state.get("out_features")):
        return None
    weights = state["in_features"] * state["out_features"]
    if DYNAMIC_INT8_WEIGHTS in submodules(layer):
        return Matrices(weights, weights, "dynamic int8")
    tensors = {**own_buffers(layer), **own_parameters(layer)}  # offloaded ones are no dicts
    data = next((tensors[n] for n in _PACKED_DATA if tensors.get(n) is not None), None)
    return None if data is None else Matrices(weights, _stored_bytes(data))


def _stored_bytes(tensor: Tensor) -> int:
    if hasattr(tensor, "__tensor_flatten__"):  # a quantized tensor that poses as a float one
        parts: list[Tensor] = [getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]]
        return sum(map(_stored_bytes, parts))
    return int(tensor.numel() * tensor.element_size())


def resident_bytes(model: PreTrainedModel) -> int:
    """The memory of a model's weights, with those that are quantized."""
    packed = (each.bytes for each in Workload.of(model).matrices if each.storage != "float")
    return int(model.get_memory_footprint()) + sum(packed)
