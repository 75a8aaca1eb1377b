"""Four-bit blocks: their bytes, and their product on every instruction set."""

import pytest
import torch
from gguf.quants import IQ4_NL

from hf_ahsd.kernels.block4_format import EVEN_LEVELS, FP4_LEVELS, Blocks, paired
from hf_ahsd.kernels.library import load_core
from hf_ahsd.quantize.imported.stored import Stored
from hf_ahsd.quantize.weight import QuantizedWeight
from tests.kernels.test_kernels import error

LEVELS = {"even": EVEN_LEVELS, "fp4": FP4_LEVELS, "wide": IQ4_NL.kvalues}


def weight_of(codes, scales, offsets, levels=EVEN_LEVELS, order=None):
    blocks = Blocks(paired(codes.byte()), scales, offsets, levels, order)
    panels = Stored.whole("w", codes.shape, lambda: blocks).panels(keeps_blocks=True)
    return QuantizedWeight.stored_as(panels, codes.shape)


@pytest.mark.parametrize("reorders", [False, True])
@pytest.mark.parametrize("levels", LEVELS)
def test_a_token_gets_the_same_bits_whatever_its_neighbours_and_the_threads(
    instruction_set, levels, reorders, threads
):
    outputs, inputs = 70, 608
    codes, order = (
        torch.randint(16, (outputs, inputs)),
        torch.randperm(inputs) if reorders else None,
    )
    scales, offsets = 1e-7 * torch.randn(2, outputs, inputs // 32).half().float()
    weight, tokens = (
        weight_of(codes, scales, offsets, LEVELS[levels], order),
        torch.randn(80, inputs),
    )
    values = torch.tensor(LEVELS[levels])[codes].view(outputs, -1, 32)
    values = (values * scales[..., None] + offsets[..., None]).flatten(1)
    expected = (tokens[:, order] if reorders else tokens) @ values.T
    assert weight.format == "reordered " * reorders + "block4"
    assert error(tokens @ weight.dequantize().T, expected) < 5e-4
    assert error(whole := weight.multiply(tokens), expected) < 0.01
    threads(3)
    for count in (*range(1, 15), 25) if load_core() else ():
        assert torch.equal(weight.multiply(tokens[:count]), whole[:count])


@pytest.mark.parametrize("levels", [*LEVELS.values(), (-16, *[0] * 14, 16), (-128, *[0] * 14, 127)])
def test_no_levels_overflow_a_sum(instruction_set, levels):
    tokens = torch.tensor([[1.0], [-1.0]]).repeat(8, 64)
    codes = torch.arange(32)[:, None].expand(32, 64) % 16
    weight = weight_of(codes, torch.ones(32, 2), torch.zeros(32, 2), levels)
    for some in (tokens, tokens[:2]):
        torch.testing.assert_close(weight.multiply(some), some @ weight.dequantize().T)


def test_an_input_that_is_not_finite_spoils_only_its_token(instruction_set):
    weight, tokens = QuantizedWeight.of(torch.randn(5, 40), "block4"), torch.randn(4, 40)
    tokens[1, 3], tokens[2, 39], tokens[3] = torch.inf, torch.nan, 0
    assert weight.multiply(tokens).isfinite().any(1).tolist() == [True, False, False, True]


def test_the_bytes_are_as_the_manual_says():
    codes, (scales, offsets) = torch.randint(16, (64, 96)), torch.randint(1, 9, (2, 64, 3)).float()
    lines = weight_of(codes, scales, offsets).panels[:, 0]
    assert lines[0, :16].view(torch.int8).tolist() == list(EVEN_LEVELS)
    block, factor = lines[1:].view(2, 3, 640)[1, 2], lines[0, 16:20].view(torch.float32)
    assert block[:512].view(4, 32, 4)[1, 5, 2] == codes[37, 64 + 6] + 16 * codes[37, 64 + 22]
    numbers = block[512:].view(torch.float16).view(2, 32)[:, 5] * factor
    assert numbers.tolist() == [scales[37, 2], offsets[37, 2]]
