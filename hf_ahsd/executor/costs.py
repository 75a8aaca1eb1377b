"""Estimates a model's pass from what it multiplies, and from how fast this machine does that."""

import dataclasses
import math
from collections import Counter
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import torch
from transformers import PreTrainedModel

from hf_ahsd.executor.model.info import model_info
from hf_ahsd.kernels.formats import FORMATS
from hf_ahsd.kernels.timings.curves import PassCost
from hf_ahsd.kernels.timings.float_products import FloatProducts, own_cost, takes_our_products
from hf_ahsd.kernels.timings.timing import (
    WIDTHS,
    Speeds,
    accelerator_speeds,
    dispatch_cost,
    quantized_cost,
    stock_cost,
)
from hf_ahsd.support.devices import execution_device
from hf_ahsd.support.model_kinds import has_cross_attention
from hf_ahsd.support.workload import Matrices, Size, Workload

_WIDTHS = (*WIDTHS, 512)
# What a layer costs apart from its products, in small torch operations. Each runs on caches that
# the products have just swept, so these are several times the counts in the code.
_STOCK_OPS, _LEAN_OPS = 450, 150
_WITH_CROSS_ATTENTION = 1.6
_LAYERS_AROUND = 2  # embedding, masks and the choice of a token cost about this many layers more
_ACTIVATIONS_PER_OP = 150  # what each further token adds: one operation for this many channels
# The same for the core, and the Python around each of its passes.
_CORE_OPS, _CORE_ACTIVATIONS_PER_OP, _AROUND_CORE_OPS = 5, 500, 500
# The same on an accelerator, in launches. They are counted from the code, and not yet measured.
_LAUNCHES = {"stock": 100, "lean": 40, "compiled": 6}
# A number of a recurrent state is read and written in fp32, at the cost of this many int8 weights.
_WEIGHTS_PER_STATE = 8
_DISK_BYTES_PER_MS = 2e6  # assumed, as that of a solid-state drive
# For each millisecond. Only the ratios matter. A CPU's are those of two server cores, and a GPU's
# are assumed.
_TYPICAL_CPU = Speeds(bytes=2e7, products=6e7, launches=500, uploads=math.inf)
_TYPICAL_CPU_IN_INT8 = _TYPICAL_CPU._replace(products=2e8)
_TYPICAL_GPU = Speeds(bytes=8e8, products=5e10, launches=150, uploads=2e7)


class PassMethod(NamedTuple):
    """How a model's passes are computed."""

    forward: Literal["stock", "core", "lean", "compiled"] = "stock"
    #: Whether they run on an int8 copy of the model.
    int8_copy: bool = False


STOCK = PassMethod()


def estimate_cost(
    model: PreTrainedModel,
    method: PassMethod = STOCK,
    workload: Workload | None = None,
    layers: int | None = None,
) -> PassCost:
    """A pass that is not the model's usual one names its own `workload`, and how many `layers`."""
    in_core = method.forward == "core"
    info = model_info(model)
    config, layers = info.config, info.layers if layers is None else layers
    workload = workload or Workload.of(model)
    groups = _grouped(workload)
    itemsize = model.dtype.itemsize
    if method.int8_copy or any(each.storage in FORMATS for each in groups):
        itemsize = 2 if in_core else 4
    specs = info.key_values
    cached_bytes = itemsize * sum(layer.numbers_per_token for layer in specs)
    # A query meets a key and its value, each about as wide as the model. Windows stay cheap.
    attention_products = 2 * config.hidden_size * sum(layer.window is None for layer in specs)

    # Offloaded weights are fetched again in every pass, however few tokens it has.
    device, (in_memory, on_disk) = execution_device(model), _offloaded_bytes(model)
    fetching = on_disk / _DISK_BYTES_PER_MS

    if device.type != "cpu":
        speeds = accelerator_speeds(device, model.dtype)
        fetching += (in_memory + on_disk) / speeds.uploads
        launches = (layers + _LAYERS_AROUND) * _LAUNCHES[method.forward]
        curve = [fetching + _roofline(groups, launches, n, speeds) for n in _WIDTHS]
        attention = cached_bytes / speeds.bytes, attention_products / speeds.products
        return PassCost(_WIDTHS, tuple(curve), *attention).rising()

    if in_core and (states := sum(each.numbers_per_row for each in info.recurrent)):
        groups.append(Matrices(_WEIGHTS_PER_STATE * states, 4 * states, "int8"))
    kernels = {each: _cpu_kernel(model, method, each, workload.size) for each in groups}
    curve = [
        fetching
        + _overhead(model, method, layers, tokens) * dispatch_cost()
        + sum(_products(each, kernel, tokens) for each, kernel in kernels.items())
        for tokens in _WIDTHS
    ]
    per_byte, per_product = _attention_rates(in_core, itemsize, workload.size)
    attention = per_byte * cached_bytes, per_product * attention_products
    cost = PassCost(_WIDTHS, tuple(curve), *attention).rising()
    audio = cost.over(getattr(config, "max_source_positions", 0))  # Whisper attends to all of it
    return dataclasses.replace(cost, milliseconds=audio.milliseconds)


def typical_cost(
    matrices: Sequence[Matrices], layers: int, method: PassMethod, device: torch.device
) -> PassCost:
    """A pass on a usual device of this kind. Nothing is timed, so it is the same at any load."""
    on_cpu = device.type == "cpu"
    if on_cpu and method.int8_copy:
        matrices = [each._replace(bytes=each.weights, storage="int8") for each in matrices]
    if on_cpu:
        is_quantized = any(each.storage != "float" for each in matrices)
        speeds = _TYPICAL_CPU_IN_INT8 if is_quantized else _TYPICAL_CPU
        operations = _fixed_operations(method, layers)
    else:
        speeds, operations = _TYPICAL_GPU, (layers + _LAYERS_AROUND) * _LAUNCHES[method.forward]
    curve = [_roofline(matrices, operations, tokens, speeds) for tokens in _WIDTHS]
    return PassCost(_WIDTHS, tuple(curve)).rising()


def _attention_rates(in_core: bool, itemsize: int, size: Size) -> tuple[float, float]:
    """A CPU's milliseconds for a byte of the cache, and for a product of two of its numbers."""
    kernel = quantized_cost("int8", "huge") if in_core else stock_cost(size, torch.float32)
    per_weight, per_product = kernel(1) / 1e9, kernel(WIDTHS[-1]) / WIDTHS[-1] / 1e9
    if in_core:  # a vector holds fewer of the cache's numbers than of int8 ones
        return per_weight, per_product * itemsize
    return 2 * per_weight / 4, per_product  # torch's attention streams at about half the speed


def _offloaded_bytes(model: PreTrainedModel) -> tuple[int, int]:
    """The bytes that accelerate keeps in the host's memory, and those that it keeps on disk."""
    places = getattr(model, "hf_device_map", {}).items()
    disk = tuple(f"{name}.".lstrip(".") for name, place in places if place == "disk")
    # An embedding counts too, since the whole table is fetched.
    sizes = {f"{name}.": each.nbytes for name, each in model.named_parameters() if each.is_meta}
    on_disk = sum(size for name, size in sizes.items() if name.startswith(disk))
    return sum(sizes.values()) - on_disk, on_disk


def _overhead(model: PreTrainedModel, method: PassMethod, layers: int, tokens: int) -> float:
    """All but the products, in small torch operations."""
    channels = (tokens - 1) * model.config.get_text_config(decoder=True).hidden_size
    if method.forward == "core":
        return _fixed_operations(method, layers) + layers * channels / _CORE_ACTIVATIONS_PER_OP
    fixed = _fixed_operations(method, layers) * (
        _WITH_CROSS_ATTENTION if has_cross_attention(model) else 1
    )
    return fixed + (layers + _LAYERS_AROUND) * channels / _ACTIVATIONS_PER_OP


def _fixed_operations(method: PassMethod, layers: int) -> int:
    if method.forward == "core":
        return _AROUND_CORE_OPS + layers * _CORE_OPS
    return (layers + _LAYERS_AROUND) * (_STOCK_OPS if method.forward == "stock" else _LEAN_OPS)


def _grouped(workload: Workload) -> list[Matrices]:
    weights: Counter[Any] = Counter()
    sizes: Counter[Any] = Counter()
    for each in workload.matrices:
        weights[each.storage, each.share] += each.weights
        sizes[each.storage, each.share] += each.bytes
    return [Matrices(weights[key], sizes[key], key[0], share=key[1]) for key in weights]


def _touched(matrices: Matrices, tokens: int) -> float:
    """The share of the matrices that a pass reads, if tokens pick their experts at random."""
    return 1 - (1 - matrices.share) ** tokens


def _products(matrices: Matrices, kernel: PassCost, tokens: int) -> float:
    touched = _touched(matrices, tokens)
    return touched * kernel(tokens * matrices.share / touched) * matrices.weights / 1e9


def _roofline(groups: Sequence[Matrices], launches: float, tokens: int, speeds: Speeds) -> float:
    streaming = sum(each.bytes * _touched(each, tokens) for each in groups) / speeds.bytes
    arithmetic = sum(each.weights * each.share * tokens for each in groups) / speeds.products
    return math.hypot(launches / speeds.launches, streaming, arithmetic)


def _cpu_kernel(
    model: PreTrainedModel, method: PassMethod, matrices: Matrices, size: Size
) -> PassCost:
    """Milliseconds for a billion of these weights."""
    dtype, in_core = model.dtype, method.forward == "core"
    size = "huge" if in_core else size
    if method.int8_copy or matrices.storage != "float":
        return quantized_cost(matrices.storage if matrices.storage in FORMATS else "int8", size)
    if in_core:
        return own_cost(size, dtype)
    is_ours = takes_our_products(model) and method.forward != "compiled"
    cost = FloatProducts(size, dtype).cost() if is_ours else stock_cost(size, dtype)
    # Weights stored in fewer bits stream faster, and take the same arithmetic.
    saving = cost(1) * max(1 - matrices.bytes / (matrices.weights * dtype.itemsize), 0)
    return PassCost(cost.tokens, tuple(time - saving for time in cost.rising().milliseconds))
