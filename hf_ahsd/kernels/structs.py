"""The structs of csrc/api.h, which says what their fields mean."""

from ctypes import POINTER, Structure, c_float, c_int32, c_void_p

import torch

VERSION = 1
TYPES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2, torch.uint8: 3}
FLOATS = (torch.float32, torch.bfloat16, torch.float16)


def _each(kind: type, names: str) -> list[tuple[str, type]]:
    return [(name, kind) for name in names.split()]


class Threads(Structure):
    _fields_ = (("count", c_int32), ("launch", c_void_p))


class Matrix(Structure):
    _fields_ = (
        ("weights", c_void_p),
        *_each(c_int32, "type outputs inputs"),
        *_each(c_void_p, "bias exact_rows"),
        ("exact_type", c_int32),
    )


class Projection(Structure):
    _fields_ = (("count", c_int32), ("parts", Matrix * 3))


class Norm(Structure):
    _fields_ = (("gain", c_void_p), ("epsilon", c_float))


class Rope(Structure):
    _fields_ = (("frequencies", c_void_p), ("pairs", c_int32), ("scale", c_float))


class Layer(Structure):
    _fields_ = (
        *_each(Projection, "qkv out gate_up down"),
        *_each(Norm, "before_attention query key after_attention before_mlp after_mlp"),
        *_each(c_int32, "rope window"),
        ("attention_scale", c_float),
        ("uses_gelu", c_int32),
    )


class Decoder(Structure):
    _fields_ = (
        ("embedding", Matrix),
        ("embedding_scale", c_float),
        *_each(c_int32, "heads kv_heads head_size layer_count rope_count"),
        ("layers", POINTER(Layer)),
        ("ropes", POINTER(Rope)),
        ("final_norm", Norm),
        ("head", Projection),
    )


class Cache(Structure):
    _fields_ = (("buffers", POINTER(c_void_p)), *_each(c_int32, "type cells"))


class Batch(Structure):
    _fields_ = (
        *_each(c_int32, "token_count move_count"),
        *_each(c_void_p, "tokens ancestry moves"),
    )
