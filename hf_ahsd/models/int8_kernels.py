"""torch's int8 matrix products, behind one interface. Which of them work is found by trying."""

import functools
import warnings

import torch
from torch import Tensor

from hf_ahsd.models.kernel_timing import Linear
from hf_ahsd.models.widening import fp32_tiles

#: Tokens arrive as unsigned bytes, which stand for their value less this.
ZERO_POINT = 128
#: Without VNNI, x86 adds the products of neighbouring weights in 16 bits. 255 times this fits.
LARGEST_PAIR = 128


class BlockedWeights:
    """oneDNN's own layout, which runs on AVX2, VNNI and AMX."""

    def __init__(self, weight: Tensor, scales: Tensor) -> None:
        self._packed = torch.ops.onednn.qlinear_prepack(weight, None)
        self._scales = scales
        self._zeros = torch.zeros(len(scales), dtype=torch.long, device="cpu")

    def unpack(self) -> Tensor:
        return self._packed.to_dense().T

    def onednn(self, tokens: Tensor) -> Tensor:
        return torch.ops.onednn.qlinear_pointwise.default(
            *(tokens, 1.0, ZERO_POINT),
            *(self._packed, self._scales, self._zeros, None),
            *(1.0, 0, torch.float32, "none", [], ""),
        )


class PanelWeights:
    """FBGEMM's layout. With AVX2 alone, oneDNN packs its weights again for every product."""

    def __init__(self, weight: Tensor, scales: Tensor) -> None:
        self._packed = _pack_panels(weight, scales)

    def unpack(self) -> Tensor:
        weight: Tensor = torch.ops.quantized.linear_unpack(self._packed)[0].int_repr()
        return weight

    def panels(self, tokens: Tensor) -> Tensor:
        # It takes only floats, and at this scale it turns them back into the same bytes.
        product = torch.ops.quantized.linear_with_input_q_dq_qweight_dq_output_fp32.default
        return product(tokens.float().sub_(ZERO_POINT), 1.0, ZERO_POINT, self._packed)


def _pack_panels(weight: Tensor, scales: Tensor, bias: Tensor | None = None) -> object:
    """It needs quantized tensors, which torch means to remove. Other kernels then take over."""
    zeros = torch.zeros(len(scales), dtype=torch.long, device="cpu")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        quantized = torch._make_per_channel_quantized_tensor(weight, scales.double(), zeros, 0)
    return torch.ops.quantized.linear_prepack(quantized, bias)


class PlainWeights:
    """Row after row. Several products read this layout, so each width can have its best."""

    def __init__(self, weight: Tensor, scales: Tensor) -> None:
        self._weight = weight
        self._scales = scales

    def unpack(self) -> Tensor:
        return self._weight

    def int_mm(self, tokens: Tensor) -> Tensor:
        if tokens.shape[1] == 1:  # its kernel misreads the strides of such a weight
            return self.widened(tokens)
        signed = (tokens ^ ZERO_POINT).view(torch.int8)
        return torch._int_mm(signed, self._weight.T) * self._scales

    def weight_only(self, tokens: Tensor) -> Tensor:
        """Has kernels for Arm, which read whole vectors without checking the width."""
        if tokens.shape[1] % 32 or len(self._weight) % 4:
            return self.widened(tokens)
        return torch._weight_int8pack_mm(tokens.float() - ZERO_POINT, self._weight, self._scales)

    def widened(self, tokens: Tensor) -> Tensor:
        values = tokens.float() - ZERO_POINT
        return (
            torch.cat([values @ tile.T for tile in fp32_tiles(self._weight, 8)], 1) * self._scales
        )


#: The layout that each product reads. A product takes unsigned tokens [n, in], and returns fp32
#: sums [n, out], each times the scale of its output channel.
LAYOUTS: dict[str, type[BlockedWeights | PanelWeights | PlainWeights]] = {
    "onednn": BlockedWeights,
    "panels": PanelWeights,
    "int_mm": PlainWeights,
    "weight_only": PlainWeights,
    "widened": PlainWeights,
}


@functools.cache
def works(product: str, largest_pair: int = LARGEST_PAIR) -> bool:
    """Whether the product runs here, and is exact while neighbours add up to `largest_pair`."""
    ramp = torch.arange(64 * 64, device="cpu").view(64, 64)
    weight = (ramp * 37 % (largest_pair + 1) - largest_pair // 2).to(torch.int8)
    weight[0], weight[1] = largest_pair // 2, -largest_pair // 2
    tokens = (ramp[:3] * 101 % 256).to(torch.uint8)
    tokens[0] = 255
    expected = (tokens.double() - ZERO_POINT) @ weight.double().T
    try:
        with torch.autocast("cpu", enabled=False):
            weights = LAYOUTS[product](weight, torch.ones(64, dtype=torch.float32, device="cpu"))
            sums = [getattr(weights, product)(tokens[:width]) for width in (1, 3)]
        is_exact = all(torch.equal(each.double(), expected[: len(each)]) for each in sums)
        return is_exact and torch.equal(weights.unpack(), weight)
    except Exception:  # a kernel that torch lacks, or lists but cannot run, raises anything
        return False


def fbgemm_linear(weight: Tensor, bias: Tensor | None = None) -> Linear:
    """Quantizes its own input, so it has the fewest dispatches. All tokens share one scale."""
    scales = weight.abs().amax(1).clamp(min=1e-12) / 127
    packed = _pack_panels((weight / scales[:, None]).round_().to(torch.int8), scales, bias)
    product = torch.ops.quantized.linear_dynamic.default
    seven_bits = not torch.cpu._is_vnni_supported()  # or its sums would saturate
    return lambda inputs: product(inputs, packed, seven_bits)


@functools.cache
def fbgemm_works() -> bool:
    weight = torch.eye(32, dtype=torch.float32, device="cpu")
    try:
        with torch.autocast("cpu", enabled=False):
            return torch.allclose(fbgemm_linear(weight)(weight + 1), weight + 1, atol=0.05)
    except Exception:  # as above
        return False


def retry_kernels() -> None:
    """For use before weights are packed, since torch's choice of engine can change at any time."""
    works.cache_clear()
    fbgemm_works.cache_clear()
