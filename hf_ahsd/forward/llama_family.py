"""Reads a model of Llama's family, as it is now, into what our own forwards need to run it."""

from collections.abc import Sequence
from typing import Any

from torch import nn

from hf_ahsd.introspect.traits import read_traits
from hf_ahsd.kernels.decoder import DecoderSpec, LayerSpec, NormSpec, RopeSpec
from hf_ahsd.kernels.structs import Weights

_FAMILIES = frozenset({"llama", "mistral", "qwen2", "qwen3", "smollm3", "phi3", "gemma3_text"})
_USES_GELU = {"SiLU": False, "SiLUActivation": False, "GELUTanh": True}


def is_llama_family(model: Any) -> bool:
    return model.config.model_type in _FAMILIES and hasattr(model, "lm_head")


def layer_windows(model: Any) -> list[int | None]:
    windows = read_traits(model).windows
    return [windows[kind] for kind in _layer_types(model)]


def read_decoder(model: Any) -> DecoderSpec:
    """Raises ValueError or AttributeError at a part that the core has no kernel for."""
    return _Reader(model).decoder()


class _Reader:
    """It takes numbers from the modules, since their forwards do not look at the config again."""

    def __init__(self, model: Any) -> None:
        self._model, self._body = model, model.model
        self._is_gemma = model.config.model_type == "gemma3_text"
        # Gemma has a RoPE for each type of layer.
        self._ropes = list(dict.fromkeys(_layer_types(model) if self._is_gemma else [None]))

    def decoder(self) -> DecoderSpec:
        model, config, table = self._model, self._model.config, self._body.embed_tokens
        self._own(self._body, "Model")
        if self._is_gemma:
            self._own(table, "Embedding")
        _require(self._is_gemma or type(table) is nn.Embedding, "another embedding")
        _require(table.max_norm is None and not model.training, "a forward that changes state")
        _require(getattr(config, "final_logit_softcapping", None) is None, "capped logits")
        layers = zip(self._body.layers, _layer_types(model), layer_windows(model), strict=False)
        return DecoderSpec(
            table.weight.detach(),
            table.embed_scale.to(table.weight.dtype).item() if self._is_gemma else 1.0,
            config.num_attention_heads,
            config.num_key_value_heads,
            self._body.layers[0].self_attn.head_dim,
            [self._layer(index, *each) for index, each in enumerate(layers)],
            [self._rope(kind) for kind in self._ropes],
            self._norm(self._body.norm),
            _weights(model.lm_head),
        )

    def _layer(self, index: int, layer: Any, kind: str | None, window: int | None) -> LayerSpec:
        self._own(layer, "DecoderLayer")
        attention, mlp = self._own(layer.self_attn, "Attention"), self._own(layer.mlp, "MLP")
        _require(attention.is_causal and attention.layer_idx == index, "a rewired layer")
        _require(getattr(attention, "attn_logit_softcapping", None) is None, "capped attention")
        dropouts = [each for name, each in layer.named_children() if "dropout" in name]
        _require(all(type(each) is nn.Dropout for each in dropouts), "another dropout")
        _require(not any(each.training for each in (attention, *dropouts)), "dropout")
        is_fused = self._model.config.model_type == "phi3"
        activation = type(mlp.activation_fn if is_fused else mlp.act_fn).__name__
        _require(activation in _USES_GELU, f"the activation {activation}")
        norms_heads = self._model.config.model_type in ("qwen3", "gemma3_text")
        second_norm, is_gemma = self._norm(layer.post_attention_layernorm), self._is_gemma
        rope = self._ropes.index(kind) if self._is_gemma else 0
        return LayerSpec(
            qkv=_projection(attention, ["qkv"] if is_fused else ["q", "k", "v"]),
            out=_projection(attention, ["o"]),
            gate_up=_projection(mlp, ["gate_up"] if is_fused else ["gate", "up"]),
            down=_projection(mlp, ["down"]),
            before_attention=self._norm(layer.input_layernorm),
            query=self._norm(attention.q_norm) if norms_heads else None,
            key=self._norm(attention.k_norm) if norms_heads else None,
            after_attention=second_norm if self._is_gemma else None,
            before_mlp=self._norm(layer.pre_feedforward_layernorm) if is_gemma else second_norm,
            after_mlp=self._norm(layer.post_feedforward_layernorm) if self._is_gemma else None,
            rope=rope if getattr(attention, "use_rope", True) else None,
            window=window,
            attention_scale=float(attention.scaling),
            uses_gelu=_USES_GELU[activation],
        )

    def _norm(self, norm: Any) -> NormSpec:
        gain = self._own(norm, "RMSNorm").weight.detach().float()
        if self._is_gemma:
            return NormSpec(1 + gain, norm.eps)
        return NormSpec(gain, norm.variance_epsilon)

    def _rope(self, kind: str | None) -> RopeSpec:
        rotary = self._own(self._body.rotary_emb, "RotaryEmbedding")
        prefix, scaling = (f"{kind}_", rotary.rope_type[kind]) if kind else ("", rotary.rope_type)
        # These switch on long texts, which slots never run, and may not have switched back yet.
        original = "original_" if "dynamic" in scaling or scaling == "longrope" else ""
        frequencies = getattr(rotary, f"{prefix}{original}inv_freq")
        return RopeSpec(frequencies, float(getattr(rotary, f"{prefix}attention_scaling")))

    def _own(self, module: nn.Module, ending: str) -> Any:
        """A like-named class of another family may do other arithmetic."""
        kind = type(module)
        is_own = kind.__module__ == type(self._model).__module__ and kind.__name__.endswith(ending)
        _require(is_own, f"a {kind.__name__}")
        return module


def _layer_types(model: Any) -> list[str | None]:
    count = min(len(model.model.layers), model.config.num_hidden_layers)
    return list(getattr(model.config, "layer_types", None) or [None] * count)[:count]


def _projection(module: nn.Module, names: Sequence[str]) -> list[Weights]:
    return [_weights(getattr(module, f"{name}_proj")) for name in names]


def _weights(layer: Any) -> Weights:
    _require(isinstance(layer, nn.Linear), f"a {type(layer).__name__}")
    if getattr(layer, "storage", None) == "int8":
        return layer.weights()
    return Weights(layer.weight, len(layer.weight), layer.weight.shape[1], layer.bias)


def _require(holds: bool, otherwise: str) -> None:
    if not holds:
        raise ValueError(f"The core has no kernel for {otherwise}.")
