"""The int4 format, its product on every instruction set, and rounding with error feedback."""

import pytest
import torch

from hf_ahsd.kernels.int4_format import LEVELS, int4_shape, store
from hf_ahsd.kernels.int8_format import rotate
from hf_ahsd.quantize.weight import QuantizedWeight
from tests.kernels.test_kernels import error, worst_cases


def correlated(count, inputs):
    """As real activations are: a few directions and a few channels carry most of them."""
    generator = torch.Generator().manual_seed(inputs)
    mixing = torch.randn(inputs, inputs, generator=generator) / torch.arange(1, inputs + 1)[:, None]
    return torch.randn(count, inputs) @ mixing * torch.randn(inputs, generator=generator).exp()


def from_nibbles(nibbles, scales, gains):
    inputs, outputs = nibbles.shape
    stored = torch.empty(int4_shape(outputs, inputs), dtype=torch.uint8)
    store(gains, nibbles.byte(), scales, stored)
    return QuantizedWeight(stored, torch.Size([outputs, inputs]), "int4")


@pytest.mark.parametrize("shape", [(64, 512), (70, 96), (7, 33), (5, 1)])
def test_a_token_gets_torchs_bits_whatever_its_neighbours_and_the_threads(
    instruction_set, shape, threads, monkeypatch
):
    tokens = torch.randn(80, shape[1])
    weight = QuantizedWeight.of(torch.randn(shape), "int4", correlated(99, shape[1]))
    threads(3)
    products = [weight.multiply(tokens[:count]) for count in (*range(1, 15), 25, 32, 80)]
    assert error(products[-1], tokens @ weight.dequantize().T) < 0.04
    monkeypatch.setenv("HF_AHSD_ISA", "torch")
    expected = weight.multiply(tokens)
    assert all(torch.equal(each, expected[: len(each)]) for each in products)


@pytest.mark.parametrize("size", [32, 256])
def test_no_nibbles_overflow_a_sum(instruction_set, size):
    tokens = worst_cases(size)[:32]
    nibbles = (rotate(tokens) > 0).T * 15  # each output has the largest levels along one token
    weight = from_nibbles(nibbles.contiguous(), torch.ones(1, 32), torch.ones(size))
    expected = tokens @ weight.dequantize().T
    assert error(weight.multiply(tokens), expected) < 0.02
    assert error(torch.cat([weight.multiply(each[None]) for each in tokens]), expected) < 0.02


def test_the_bytes_are_as_the_manual_says():
    nibbles, scales = torch.randint(16, (96, 64)), torch.randint(1, 9, (3, 64)).float()
    gains = torch.randint(1, 9, (96,)).float()
    weight = from_nibbles(nibbles, scales, gains)
    groups = torch.tensor(LEVELS)[nibbles].T.reshape(64, 3, 32) * scales.T[..., None]
    torch.testing.assert_close(weight.dequantize(), rotate(groups).flatten(1) / 32 * gains)
    stored = weight.panels.flatten()
    assert torch.equal(stored[:192].view(torch.bfloat16), gains.bfloat16())
    last = stored[192:].view(2, 3, -1)[1, 2]
    assert last[:512].view(4, 32, 4)[1, 5, 2] == nibbles[64 + 10, 37] + 16 * nibbles[64 + 14, 37]
    assert last[512:].view(torch.bfloat16)[5] == scales[2, 37]


@pytest.mark.parametrize("inputs", [96, 600])
def test_error_feedback_more_than_halves_the_error_on_new_tokens(inputs):
    weight, samples, new = (
        torch.randn(40, inputs),
        correlated(2000, inputs),
        correlated(200, inputs),
    )
    samples[0] *= 1e4  # an attention sink
    nearest, fitted = (
        error(new @ QuantizedWeight.of(weight, "int4", each).dequantize().T, new @ weight.T)
        for each in (None, samples)
    )
    assert 2 * fitted < nearest < 0.11


@pytest.mark.parametrize("count", [1, 3, 20])
def test_a_few_samples_do_little_harm_and_dead_channels_none(count):
    weight, samples, new = torch.randn(40, 128), torch.randn(count + 5, 128), torch.randn(99, 128)
    samples[count:], weight[3], weight[:, 7] = 0, 0, 0
    samples[:, 9] = new[:, 9] = 0
    found = QuantizedWeight.of(weight, "int4", samples).dequantize()
    assert not found[3].any()
    assert error(new @ found.T, new @ weight.T) < 0.13


def test_what_cannot_be_quantized_or_read_is_refused():
    weight = torch.randn(8, 32)
    with pytest.raises(ValueError, match=r"no weight format 'int3'\. Choose from int8, int4"):
        QuantizedWeight.of(weight, "int3")
    with pytest.raises(ValueError, match="not finite"):
        QuantizedWeight.of(weight, "int4", torch.full((2, 32), torch.inf))
    with pytest.raises(ValueError, match=r"stored as .* in int4 .*, not \(9, 64\)"):
        QuantizedWeight.stored_as(QuantizedWeight.of(weight, "int4").panels[:-1], (8, 32))


def test_the_rows_of_an_int8_table_are_those_of_the_whole():
    table, ids = QuantizedWeight.of(torch.randn(70, 90)), torch.tensor([[0, 69], [33, 33]])
    assert torch.equal(table.rows(ids), table.dequantize()[ids])
    with pytest.raises(IndexError, match="70 rows"):
        table.rows(ids + 1)
