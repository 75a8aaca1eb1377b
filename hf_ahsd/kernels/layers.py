"""Turns a decoder's specs into the core's structs. Shapes that do not fit raise ValueError."""

from collections.abc import Sequence

import torch
from torch import Tensor

from hf_ahsd.kernels.binding import Binder, Weights
from hf_ahsd.kernels.cache_specs import KeyValues, Recurrent
from hf_ahsd.kernels.specs import (
    AttentionSpec,
    ConvolutionSpec,
    DecoderSpec,
    DeltaRuleSpec,
    ExpertsSpec,
    FeedForwardSpec,
    LayerInputsSpec,
    LayerSpec,
    MixerSpec,
    MlpSpec,
    NormSpec,
    RopeSpec,
)
from hf_ahsd.kernels.structs import (
    INT8_TYPE,
    ROPE_AXES,
    Activation,
    Attention,
    Convolution,
    Decoder,
    DeltaRule,
    Experts,
    FeedForward,
    Layer,
    LayerInputs,
    Matrix,
    Mixer,
    Mlp,
    Norm,
    Projection,
    Rope,
)

# As the enums of csrc/api.h.
_ATTENTION, _GATED_DELTA, _SHORT_CONVOLUTION, _MAMBA2, _NO_MIXER = range(5)
_KEYS_AND_VALUES, _KEYS_AS_VALUES, _EARLIER_LAYER = range(3)
_MLP, _EXPERTS, _MLP_AND_EXPERTS, _NO_FEED_FORWARD = range(4)
_LARGEST_INT = 2**31 - 1


class DecoderBinder(Binder):
    """Describes a decoder to the core. It reads the matrices where they are."""

    def __init__(self, spec: DecoderSpec) -> None:
        super().__init__()
        self.key_values: list[KeyValues] = []
        self.recurrent: list[Recurrent] = []
        self._spec, self._hidden = spec, spec.embedding.inputs
        self._widest_row, self._most_ranks = self._hidden, 0
        #: For each layer with keys of its own, its index among those.
        self._key_layers: dict[int, int] = {}
        self.decoder = self._decoder(spec)

    def _decoder(self, spec: DecoderSpec) -> Decoder:
        inputs = self._layer_inputs(spec.layer_inputs) if spec.layer_inputs else LayerInputs()
        layers = [self._layer(*each, inputs.size) for each in enumerate(spec.layers)]
        return Decoder(
            embedding=self._table(spec.embedding),
            embedding_scale=spec.embedding_scale,
            residual_scale=spec.residual_scale,
            logit_scale=spec.logit_scale,
            logit_cap=spec.logit_cap or 0,
            layer_count=len(layers),
            rope_count=len(spec.ropes),
            layers=(Layer * len(layers))(*layers),
            ropes=(Rope * len(spec.ropes))(*map(self._rope, spec.ropes)),
            layer_inputs=inputs,
            final_norm=self._norm(spec.final_norm),
            head=self.projection([spec.head], self._hidden, spec.head.outputs),
            widest_row=self._widest_row,
            most_ranks=max(self._most_ranks, _ranks([spec.head])),
        )

    def _layer(self, index: int, layer: LayerSpec, input_size: int) -> Layer:
        mixer = self._mixer(index, layer.mixer) if layer.mixer else Mixer(_NO_MIXER)
        bound = Layer(mixer, self._feed_forward(layer.feed_forward))
        bound.output_scale = layer.output_scale
        if input_size != (layer.injection.down.inputs if layer.injection else 0):
            raise ValueError(f"Layer {index} does not take an input of {input_size} channels.")
        if layer.injection:
            bound.injection = self._mlp(layer.injection, input_size)
        return bound

    def _mixer(self, index: int, mixer: MixerSpec) -> Mixer:
        method, bound = mixer.method, Mixer()
        if isinstance(method, AttentionSpec):
            bound.kind, bound.attention = _ATTENTION, self._attention(method)
            bound.cache_layer = self._key_layer(index, method)
            mixed, keys = method.heads * method.head_size, method.kv_heads * method.head_size
            queries = 2 * mixed if method.is_gated else mixed
            self._widest_row = max(self._widest_row, queries + 2 * keys)
            own_keys = {_KEYS_AND_VALUES: 2 * keys, _KEYS_AS_VALUES: keys, _EARLIER_LAYER: 0}
            projected = queries + own_keys[bound.attention.key_source]
        else:
            bound.cache_layer, channels = len(self.recurrent), method.keeps.channels
            self.recurrent.append(method.keeps)
            if isinstance(method, DeltaRuleSpec):
                bound.convolution = self._convolution(method.convolution)
                mixed = method.value_heads * method.value_size
                projected = channels + mixed + 2 * method.value_heads
                bound.kind, bound.delta_rule = _GATED_DELTA, self._delta_rule(method, projected)
                if method.skips is not None:  # the core still writes a strength for each head
                    self._widest_row = max(self._widest_row, projected)
                    bound.kind, projected = _MAMBA2, projected - method.value_heads
            else:
                bound.kind, bound.convolution = _SHORT_CONVOLUTION, self._convolution(method)
                mixed, projected = channels, 3 * channels
        bound.before, bound.after = self._norm(mixer.before), self._norm(mixer.after)
        bound.in_ = self._projection(mixer.projection, self._hidden, projected)
        bound.out = self._projection([mixer.output], mixed, self._hidden)
        return bound

    def _attention(self, spec: AttentionSpec) -> Attention:
        heads, kv_heads, size, ropes = spec.heads, spec.kv_heads, spec.head_size, self._spec.ropes
        if min(heads, kv_heads, size) < 1 or heads % kv_heads:
            raise ValueError(f"{heads} heads of {size} cannot share {kv_heads} key heads evenly.")
        if spec.rope not in (None, *range(len(ropes))) or (spec.window or 0) < 0:
            raise ValueError(f"There is no RoPE {spec.rope}, or no window of {spec.window}.")
        if spec.rope is not None and 2 * len(ropes[spec.rope].frequencies) > size:
            raise ValueError(f"RoPE turns more than a head's {size} channels.")
        source = _KEYS_AS_VALUES if spec.keys_as_values else _KEYS_AND_VALUES
        spans = spec.norms_span_heads
        return Attention(
            *(heads, kv_heads, size, source if spec.keys_from is None else _EARLIER_LAYER),
            query=self._norm(spec.query_norm, heads * size if spans else size),
            key=self._norm(spec.key_norm, kv_heads * size if spans else size),
            value=self._norm(spec.value_norm, size),
            norms_span_heads=spans,
            is_gated=spec.is_gated,
            rope=-1 if spec.rope is None else spec.rope,
            window=min(spec.window or 0, _LARGEST_INT),
            scale=spec.scale,
            scale_growth=spec.scale_growth,
            growth_period=min(max(spec.growth_period, 1), _LARGEST_INT),
            sinks=self._optional_vector("the sinks", spec.sinks, heads),
        )

    def _key_layer(self, index: int, spec: AttentionSpec) -> int:
        keeps = KeyValues(spec.kv_heads, spec.head_size, spec.window)
        if spec.keys_from is None:
            self.key_values.append(keeps)
            return self._key_layers.setdefault(index, len(self.key_values) - 1)
        source = self._key_layers.get(spec.keys_from)
        if source is None or self.key_values[source] != keeps:
            raise ValueError(f"Layer {index} cannot read the keys of layer {spec.keys_from}.")
        return source

    def _convolution(self, spec: ConvolutionSpec) -> Convolution:
        weights = self.vector("a convolution", spec.weights.T.flatten(), spec.weights.numel())
        return Convolution(weights, self._optional_vector("a bias", spec.bias, len(spec.weights)))

    def _delta_rule(self, spec: DeltaRuleSpec, projected: int) -> DeltaRule:
        channels, _, *sizes, is_mamba = spec.keeps
        convolved = 2 * spec.key_heads * spec.key_size + spec.value_heads * spec.value_size
        if min(sizes) < 1 or spec.value_heads % spec.key_heads or channels != convolved:
            raise ValueError(f"The delta rule cannot have the shape {spec.keeps}.")
        order = None
        if spec.order is not None:
            within = spec.order.clamp(0, projected - 1 - is_mamba * spec.value_heads).int()
            order = self.address("the outputs' order", within, (projected,), [torch.int32])
        return DeltaRule(
            self.vector("the decay rates", spec.decay_rates, spec.value_heads),
            self.vector("the step biases", spec.step_biases, spec.value_heads),
            self._norm(spec.output_norm, spec.value_size * (spec.value_heads if is_mamba else 1)),
            self._optional_vector("the skips", spec.skips, spec.value_heads),
            order,
        )

    def _feed_forward(self, spec: FeedForwardSpec) -> FeedForward:
        if not (spec.mlp or spec.experts):
            return FeedForward(_NO_FEED_FORWARD)
        bound = FeedForward(_MLP, after=self._norm(spec.after))
        if spec.mlp:
            projected = spec.mlp.activation.inputs_for(spec.mlp.down.inputs)
            bound.mlp = self._mlp(spec.mlp, projected + bool(spec.mlp.output_gate))
        if spec.experts:
            bound.kind = _MLP_AND_EXPERTS if spec.mlp else _EXPERTS
            bound.experts = self._experts(spec.experts)
        return bound

    def _mlp(self, spec: MlpSpec, projected: int) -> Mlp:
        parts = [*spec.gate_up, spec.output_gate] if spec.output_gate else spec.gate_up
        return Mlp(
            self._projection(parts, self._hidden, projected),
            self._projection([spec.down], spec.down.inputs, self._hidden),
            Activation(*spec.activation),
            self._norm(spec.before),
            self._norm(spec.after),
        )

    def _experts(self, spec: ExpertsSpec) -> Experts:
        count, inner, hidden = spec.router.outputs, spec.down.inputs, self._hidden
        shapes = spec.gate_up.outputs, spec.gate_up.inputs, spec.down.outputs
        wanted = spec.activation.inputs_for(inner), hidden, hidden
        if not 1 <= spec.active <= count or shapes != wanted:
            raise ValueError(f"The core cannot run {spec.active} of {count} experts of {shapes}.")
        return Experts(
            *(count, spec.active, spec.renormalizes),
            router=self._projection([spec.router], hidden, count),
            gate_up=self.stack(spec.gate_up, count),
            down=self.stack(spec.down, count),
            activation=Activation(*spec.activation),
            before_router=self._norm(spec.before_router),
            before=self._norm(spec.before),
            after=self._norm(spec.after),
            scales=self._optional_vector("the experts' scales", spec.scales, count),
            choice_biases=self._optional_vector("the router's biases", spec.choice_biases, count),
        )

    def _layer_inputs(self, spec: LayerInputsSpec) -> LayerInputs:
        size = len(spec.norm.gain)
        shape = self._spec.embedding.outputs, size * len(self._spec.layers)
        if (spec.table.outputs, spec.table.inputs) != shape:
            raise ValueError(f"The table of the layers' inputs is not of the shape {shape}.")
        projection = self._projection([spec.projection], self._hidden, shape[1])
        table, norm = self._table(spec.table), self._norm(spec.norm, size)
        return LayerInputs(size, table, spec.table_scale, projection, norm)

    def _projection(self, parts: Sequence[Weights], inputs: int, outputs: int) -> Projection:
        self._widest_row = max(self._widest_row, inputs, outputs)
        self._most_ranks = max(self._most_ranks, _ranks(parts))
        return self.projection(parts, inputs, outputs)

    def _table(self, table: Weights) -> Matrix:
        if table.format and table.format.type != INT8_TYPE:
            raise ValueError("The core needs an embedding in floats or in int8.")
        return self.matrix(table)

    def _norm(self, norm: NormSpec | None, size: int | None = None) -> Norm:
        if norm is None:
            return Norm()
        return Norm(self.vector("a norm's gain", norm.gain, size or self._hidden), norm.epsilon)

    def _rope(self, rope: RopeSpec) -> Rope:
        pairs = len(rope.frequencies)
        axes = torch.zeros(pairs, device="cpu") if rope.axes is None else rope.axes
        axes = axes.clamp(0, ROPE_AXES - 1).int()
        frequencies = self.vector("RoPE's table", rope.frequencies, pairs)
        return Rope(
            frequencies, self.address("axes", axes, (pairs,), [torch.int32]), pairs, rope.scale
        )

    def _optional_vector(self, name: str, values: Tensor | None, size: int) -> int | None:
        return None if values is None else self.vector(name, values, size)


def _ranks(parts: Sequence[Weights]) -> int:
    return sum(len(adapter.down) for part in parts for adapter in part.adapters)
