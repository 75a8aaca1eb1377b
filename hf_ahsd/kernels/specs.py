"""What the core needs to know of a model. A family's reader fills these in."""

from collections.abc import Mapping, Sequence
from enum import IntEnum
from typing import NamedTuple

from torch import Tensor

from hf_ahsd.kernels.binding import Weights
from hf_ahsd.kernels.cache_specs import Recurrent


class NormSpec(NamedTuple):
    """An RMS norm."""

    gain: Tensor
    epsilon: float


class RopeSpec(NamedTuple):
    frequencies: Tensor
    scale: float
    #: For each frequency, the axis of the position that it takes. None means the first.
    axes: Tensor | None = None


class AttentionSpec(NamedTuple):
    """An attention layer, whose projection gives the queries, the keys and the values."""

    heads: int
    kv_heads: int
    head_size: int
    scale: float
    #: An index into the decoder's `ropes`.
    rope: int | None
    window: int | None
    query_norm: NormSpec | None = None
    key_norm: NormSpec | None = None
    value_norm: NormSpec | None = None
    #: Whether queries and keys are normed over all their heads at once.
    norms_span_heads: bool = False
    #: Whether each query is followed by a gate for its result.
    is_gated: bool = False
    #: Whether the keys, before their norm, are the values too.
    keys_as_values: bool = False
    #: The earlier layer whose keys and values it reads, if it has none of its own.
    keys_from: int | None = None
    #: For each head, the score of a key that has no value.
    sinks: Tensor | None = None
    #: The scale is multiplied by 1 + scale_growth * log(1 + position // growth_period).
    scale_growth: float = 0.0
    growth_period: int = 1


class ConvolutionSpec(NamedTuple):
    """A short convolution. As a mixer, its projection gives two gates and the values."""

    #: [channels, kernel size]
    weights: Tensor
    bias: Tensor | None

    @property
    def keeps(self) -> Recurrent:
        return Recurrent(*self.weights.shape)


class DeltaRuleSpec(NamedTuple):
    """A delta-rule layer. It projects queries, keys, values, gates, strengths and decay steps."""

    convolution: ConvolutionSpec
    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    decay_rates: Tensor
    step_biases: Tensor
    output_norm: NormSpec
    #: With these it is Mamba-2, which projects gates, values, keys, queries and steps. It adds this
    #: much of each head's values to its result.
    skips: Tensor | None = None
    #: For each place of the projection, the output that belongs there.
    order: Tensor | None = None

    @property
    def keeps(self) -> Recurrent:
        sizes = self.key_heads, self.value_heads, self.key_size, self.value_size
        return Recurrent(*self.convolution.keeps[:2], *sizes, self.skips is not None)


class MixerSpec(NamedTuple):
    """The part of a layer in which tokens see each other."""

    method: AttentionSpec | DeltaRuleSpec | ConvolutionSpec
    #: One matrix, or several whose outputs follow one another.
    projection: Sequence[Weights]
    output: Weights
    before: NormSpec | None
    after: NormSpec | None = None


class ActivationKind(IntEnum):
    SILU = 0
    GELU_TANH = 1
    #: gpt-oss's, in which gates and ups alternate.
    CLAMPED_SWIGLU = 2
    #: It has no gates.
    SQUARED_RELU = 3


class ActivationSpec(NamedTuple):
    kind: ActivationKind
    alpha: float = 0.0
    limit: float = 0.0

    def inputs_for(self, outputs: int) -> int:
        return outputs if self.kind == ActivationKind.SQUARED_RELU else 2 * outputs


class MlpSpec(NamedTuple):
    gate_up: Sequence[Weights]
    down: Weights
    activation: ActivationSpec
    before: NormSpec | None
    after: NormSpec | None = None
    #: With one output, whose sigmoid weighs the result, as for a shared expert.
    output_gate: Weights | None = None


class ExpertsSpec(NamedTuple):
    router: Weights
    #: How many experts a token goes through.
    active: int
    #: These two have the experts as their first dimension.
    gate_up: Weights
    down: Weights
    activation: ActivationSpec
    before_router: NormSpec
    before: NormSpec
    after: NormSpec | None = None
    #: Whether the weights of a token's experts are made to add up to 1.
    renormalizes: bool = True
    #: For each expert, a factor on its weight.
    scales: Tensor | None = None
    #: With these, weights are sigmoids and not a softmax. They are added only to choose experts.
    choice_biases: Tensor | None = None


class FeedForwardSpec(NamedTuple):
    """An MLP, experts, the sum of both, or nothing."""

    mlp: MlpSpec | None = None
    experts: ExpertsSpec | None = None
    after: NormSpec | None = None


class LayerSpec(NamedTuple):
    mixer: MixerSpec | None
    feed_forward: FeedForwardSpec
    #: An MLP with gates alone, whose ups are the layer's own input.
    injection: MlpSpec | None = None
    output_scale: float = 1.0


class LayerInputsSpec(NamedTuple):
    """Each layer's input is its part of a token's row, plus that of the normed projection."""

    table: Weights
    table_scale: float
    projection: Weights
    norm: NormSpec


class DecoderSpec(NamedTuple):
    embedding: Weights
    layers: Sequence[LayerSpec]
    ropes: Sequence[RopeSpec]
    final_norm: NormSpec
    head: Weights
    embedding_scale: float = 1.0
    #: On all that a layer adds to the residual stream.
    residual_scale: float = 1.0
    logit_scale: float = 1.0
    logit_cap: float | None = None
    layer_inputs: LayerInputsSpec | None = None
    #: Tokens that the model reads as other tokens.
    aliases: Mapping[int, int] = {}
