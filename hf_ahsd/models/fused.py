"""The forward pass of an int8 model of the Llama family, with fewer dispatches.

It does the stock forward's arithmetic on the model's own matrices, and keeps the same keys and
values. It quantizes an input once for all the matrices that read it, and works in place.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from hf_ahsd.models.attention import attend
from hf_ahsd.models.cache import LaneCache
from hf_ahsd.models.int8 import quantize_tokens, rotate
from hf_ahsd.models.int8_layers import int8_layers
from hf_ahsd.models.layout import Block
from hf_ahsd.models.llama_family import (
    foreign_hooks,
    has_stock_code,
    is_llama_family,
    layer_windows,
)

_MATRICES_PER_LAYER = 7


def can_fuse(model: Any, once_copied: bool = False) -> bool:
    """With `once_copied`, whether the model's int8 copy could, which has no hooks."""
    if not is_llama_family(model):
        return False
    if once_copied:
        return all(map(has_stock_code, model.modules()))
    int8 = set(int8_layers(model))
    hooks = (hook for module in model.modules() for hook in foreign_hooks(module))
    return (
        len(int8) == _MATRICES_PER_LAYER * len(model.model.layers) + 1
        and model.dtype == torch.float32
        and not model.training
        and all(has_stock_code(each) or each in int8 for each in model.modules())
        and all(getattr(hook, "__name__", None) == "widen_embedding" for hook in hooks)
    )


class FusedForward:
    def __init__(self, model: Any) -> None:
        self.device = torch.device("cpu")
        self._model = model
        self._windows = layer_windows(model)
        self._groups = model.config.num_attention_heads // model.config.num_key_value_heads
        self._head_size = model.model.layers[0].self_attn.head_dim

    @torch.no_grad()
    def __call__(self, block: Block, cache: LaneCache, outputs: int) -> Tensor:
        with torch.autocast("cpu", enabled=False):
            return self._run(block, cache, outputs)

    def _run(self, block: Block, cache: LaneCache, outputs: int) -> Tensor:
        body, (rows, width) = self._model.model, block.tokens.shape
        hidden = body.embed_tokens(block.tokens.view(-1))  # [rows * width, channels]
        cos, sin = (part[:, None] for part in body.rotary_emb(hidden, block.model_positions(cache)))
        sin[..., : self._head_size // 2].neg_()  # so that `rotate_half` is a plain roll
        masks = {
            window: block.folded_mask(torch.float32, window, self._groups)
            for window in set(self._windows)
        }

        for index, (layer, window) in enumerate(zip(body.layers, self._windows, strict=False)):
            attention, mlp = layer.self_attn, layer.mlp
            projections = (attention.q_proj, attention.k_proj, attention.v_proj)
            queries, keys, values = (
                each.view(rows, width, -1, self._head_size).transpose(1, 2)
                for each in _project(_normalize(hidden, layer.input_layernorm), *projections)
            )
            if "q_norm" in attention._modules:
                queries = _normalize(queries, attention.q_norm)
                keys = _normalize(keys, attention.k_norm)
            keys = cache.store(2 * index, _apply_rope(keys, cos, sin), block.placement)
            values = cache.store(2 * index + 1, values, block.placement)
            queries, runs = _apply_rope(queries, cos, sin), block.placement.runs
            mixed = attend(queries, keys, values, masks[window], runs).reshape(rows * width, -1)
            if layer is body.layers[-1] and outputs < width:  # the rest was read only for its keys
                mixed, hidden = (_last(each, rows, outputs) for each in (mixed, hidden))
            hidden += _project(mixed, attention.o_proj)[0]

            normed = _normalize(hidden, layer.post_attention_layernorm)
            gate, up = _project(normed, mlp.gate_proj, mlp.up_proj)
            hidden += _project(functional.silu(gate, inplace=True).mul_(up), mlp.down_proj)[0]

        return self._model.lm_head(_normalize(hidden, body.norm)).view(rows, outputs, -1)


def _project(inputs: Tensor, *layers: Any) -> list[Tensor]:
    quantized = quantize_tokens(rotate(inputs))
    products = [(layer.int8.multiply(*quantized), layer._parameters["bias"]) for layer in layers]
    return [product if bias is None else product.add_(bias) for product, bias in products]


def _normalize(hidden: Tensor, norm: Any) -> Tensor:
    scale = hidden.square().mean(-1, keepdim=True).add_(norm.variance_epsilon).rsqrt_()
    return (hidden * scale).mul_(norm.weight)


def _apply_rope(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    return (heads * cos).add_(heads.roll(heads.shape[-1] // 2, -1).mul_(sin))


def _last(tokens: Tensor, rows: int, count: int) -> Tensor:
    return tokens.unflatten(0, (rows, -1))[:, -count:].flatten(0, 1)
