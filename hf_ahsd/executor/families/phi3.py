"""Phi-3, whose projections are fused."""

from typing import Any

from torch import nn

from hf_ahsd.executor.families.llama import LlamaReader
from hf_ahsd.executor.families.modules import activation, linears, require
from hf_ahsd.kernels.binding import Weights
from hf_ahsd.kernels.specs import LayerSpec, MlpSpec, NormSpec


class Phi3Reader(LlamaReader):
    def layer(self, index: int, layer: nn.Module) -> LayerSpec:
        for dropout in (layer.resid_attn_dropout, layer.resid_mlp_dropout):
            require(type(dropout) is nn.Dropout, "this dropout")
        return super().layer(index, layer)

    def attention_weights(self, module: nn.Module) -> list[Weights]:
        return linears(module, "qkv_proj", "o_proj")

    def mlp(self, module: Any, before: NormSpec | None) -> MlpSpec:
        gate_up, down = linears(self.own(module, "MLP"), "gate_up_proj", "down_proj")
        return MlpSpec([gate_up], down, activation(module.activation_fn), before)
