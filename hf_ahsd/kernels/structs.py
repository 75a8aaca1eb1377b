"""The structs of csrc/api.h."""

from ctypes import POINTER, Structure, c_double, c_float, c_int32, c_int64, c_void_p

import torch

VERSION = 6
MOST_PARTS, ROPE_AXES = 4, 3  # of a projection, and of a position
TYPES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}
INT8_TYPE, INT4_TYPE, BLOCK4_TYPE, REORDERED_BLOCK4_TYPE = 3, 4, 5, 6
FLOATS = (torch.float32, torch.bfloat16, torch.float16)


def _each(kind: type, names: str) -> list[tuple[str, type]]:
    return [(name, kind) for name in names.split()]


class Threads(Structure):
    _fields_ = (("count", c_int32), ("launch", c_void_p))


class Adapter(Structure):
    _fields_ = (
        *_each(c_void_p, "down up"),
        *_each(c_int32, "type rank"),
        ("scale", c_float),
        *_each(c_int32, "number is_active"),
    )


class Matrix(Structure):
    _fields_ = (
        ("weights", c_void_p),
        *_each(c_int32, "type outputs inputs"),
        *_each(c_void_p, "bias exact_rows"),
        *_each(c_int32, "exact_type is_transposed adapter_count"),
        ("adapters", POINTER(Adapter)),
    )


class Projection(Structure):
    _fields_ = (("count", c_int32), ("parts", Matrix * MOST_PARTS))


class Norm(Structure):
    _fields_ = (("gain", c_void_p), ("epsilon", c_float))


class Rope(Structure):
    _fields_ = (*_each(c_void_p, "frequencies axes"), ("pairs", c_int32), ("scale", c_float))


class Attention(Structure):
    _fields_ = (
        *_each(c_int32, "heads kv_heads head_size key_source"),
        *_each(Norm, "query key value"),
        *_each(c_int32, "norms_span_heads is_gated rope window"),
        *_each(c_float, "scale scale_growth"),
        ("growth_period", c_int32),
        ("sinks", c_void_p),
    )


class Convolution(Structure):
    _fields_ = (("weights", c_void_p), ("bias", c_void_p))


class DeltaRule(Structure):
    _fields_ = (
        *_each(c_void_p, "decay_rates step_biases"),
        ("output", Norm),
        *_each(c_void_p, "skips order"),
    )


class Mixer(Structure):
    _fields_ = (
        *_each(c_int32, "kind cache_layer"),
        *_each(Norm, "before after"),
        *_each(Projection, "in_ out"),
        ("attention", Attention),
        ("convolution", Convolution),
        ("delta_rule", DeltaRule),
    )


class Activation(Structure):
    _fields_ = (("kind", c_int32), *_each(c_float, "alpha limit"))


class Mlp(Structure):
    _fields_ = (
        *_each(Projection, "gate_up down"),
        ("activation", Activation),
        *_each(Norm, "before after"),
    )


class Experts(Structure):
    _fields_ = (
        *_each(c_int32, "count active renormalizes"),
        ("router", Projection),
        *_each(Matrix, "gate_up down"),
        ("activation", Activation),
        *_each(Norm, "before_router before after"),
        *_each(c_void_p, "scales choice_biases"),
    )


class FeedForward(Structure):
    _fields_ = (("kind", c_int32), ("mlp", Mlp), ("experts", Experts), ("after", Norm))


class Layer(Structure):
    _fields_ = (
        ("mixer", Mixer),
        ("feed_forward", FeedForward),
        ("injection", Mlp),
        ("output_scale", c_float),
    )


class LayerInputs(Structure):
    _fields_ = (
        ("size", c_int32),
        ("table", Matrix),
        ("table_scale", c_float),
        ("projection", Projection),
        ("norm", Norm),
    )


class Decoder(Structure):
    _fields_ = (
        ("embedding", Matrix),
        *_each(c_float, "embedding_scale residual_scale logit_scale logit_cap"),
        *_each(c_int32, "layer_count rope_count"),
        ("layers", POINTER(Layer)),
        ("ropes", POINTER(Rope)),
        ("layer_inputs", LayerInputs),
        ("final_norm", Norm),
        ("head", Projection),
        *_each(c_int32, "widest_row most_ranks"),
    )


class LayerCache(Structure):
    _fields_ = (*_each(c_int32, "heads head_size table"), ("offset", c_int64))


class RecurrentLayer(Structure):
    _fields_ = (
        *_each(c_int32, "channels kernel_size key_heads value_heads key_size value_size"),
        *_each(c_int64, "state_offset trace_offset"),
    )


class Cache(Structure):
    _fields_ = (
        *_each(c_int32, "type is_int16 layer_count table_count"),
        ("layers", POINTER(LayerCache)),
        ("tables", POINTER(c_void_p)),
        ("recurrent_count", c_int32),
        ("recurrent_layers", POINTER(RecurrentLayer)),
        *_each(POINTER(c_void_p), "states traces"),
        ("trace_size", c_int64),
    )


class Batch(Structure):
    _fields_ = (
        ("token_count", c_int32),
        *_each(c_void_p, "tokens ancestry checkpoints embeddings"),
        ("feature_count", c_int32),
        *_each(c_void_p, "feature_layers features"),
    )


class Nucleus(Structure):
    _fields_ = (("spare", c_double), ("filler", c_float))
