"""The core's single operations against torch, and the binding's checks."""

import multiprocessing
import platform
import random
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from hf_ahsd.executor.families.readers import read_decoder
from hf_ahsd.kernels import int8_format, library
from hf_ahsd.kernels.binding import Weights
from hf_ahsd.kernels.cache import CacheLayout, RowBlocks
from hf_ahsd.kernels.cache_specs import KeyValues
from hf_ahsd.kernels.decoder import BoundDecoder, Token
from hf_ahsd.kernels.products import best_few, linear
from hf_ahsd.kernels.structs import FLOATS
from hf_ahsd.kernels.targets import targets
from hf_ahsd.quantize.weight import QuantizedWeight
from tests import families, tiny


def error(found, expected):
    return (found.double() - expected.double()).norm() / expected.double().norm()


def int8_product(weight, tokens):
    return QuantizedWeight.of(weight).multiply(tokens)


def test_every_build_is_there_and_the_fastest_is_chosen(monkeypatch):
    assert all(library._path(name).exists() for name in targets(platform.machine()))
    monkeypatch.delenv("HF_AHSD_ISA", raising=False)
    assert library.core_name() == library.runnable_builds()[0] != "reference"


@pytest.mark.parametrize("dtype", FLOATS)
def test_a_float_product_is_the_rounded_exact_one(instruction_set, dtype):
    rng = random.Random(0)
    for tokens in [*range(1, 14), 40, 150]:
        outputs, inputs = rng.randint(1, 99), rng.choice([1, 7, 32, 95, 1024, 2100])
        # Small whole numbers make every sum exact, whatever its order.
        shapes = (tokens, inputs), (outputs, inputs), (outputs,)
        values, weight, bias = (torch.randint(-4, 5, shape).to(dtype) for shape in shapes)
        exact = values.double() @ weight.double().T + bias
        assert torch.equal(linear(values, Weights(weight, outputs, inputs, bias)), exact.to(dtype))


@pytest.mark.parametrize("shape", [(64, 512), (70, 96), (7, 33), (5, 1)])
def test_an_int8_token_is_accurate_whatever_its_neighbours_and_its_outliers(instruction_set, shape):
    weight, tokens = torch.randn(shape), torch.randn(15, shape[1])
    tokens[1] *= 1e25
    tokens[2] = 0
    tokens[4, -1], tokens[5, 0] = torch.nan, torch.inf
    tokens[:, 0] *= 30
    together = int8_product(weight, tokens)
    alone = torch.cat([int8_product(weight, token[None]) for token in tokens])
    torch.testing.assert_close(together, alone, rtol=0, atol=0, equal_nan=True)
    assert not together[2].any()
    assert together[4:6].isnan().all()
    assert all(error(together[at], weight @ tokens[at]) < 0.03 for at in (0, 1, 3))
    assert error(QuantizedWeight.of(weight).dequantize(), weight) < 0.02


def worst_cases(size):
    """Rows that are, once rotated, as large as can be on runs of neighbours. Each meets itself."""
    places = torch.arange(size)
    runs = [places < count for count in (1, 2, 3, 4, 8, 16, 32, size)]
    runs += [(places < count) & (places % 4 < 2) for count in (8, 16, 32)]
    rotated = torch.stack(runs).float()
    return int8_format.rotate(torch.cat([rotated, -rotated, rotated * torch.randn(size).sign()]))


@pytest.mark.parametrize("size", [32, 64, 256])
def test_int8_gives_torchs_bits_and_no_sum_overflows(instruction_set, size, monkeypatch):
    rows = torch.cat([worst_cases(size), torch.randn(40, size) ** 3]).repeat(1, 3)
    panels, product = QuantizedWeight.of(rows).panels, int8_product(rows, rows)
    assert error(product, rows @ rows.T) < 0.02
    monkeypatch.setenv("HF_AHSD_ISA", "torch")
    assert torch.equal(panels, QuantizedWeight.of(rows).panels)
    assert torch.equal(product, int8_product(rows, rows))


@pytest.mark.parametrize("size", [1, 3, 130, 5001])
def test_the_best_few_are_softmaxs(instruction_set, size):
    scores = 8 * torch.randn(3, size)
    scores[1, 1::2] = -torch.inf
    scores[2] = scores[2].sort().values
    expected = scores.softmax(-1).topk(min(4, size))
    tokens, probabilities = best_few(scores, 4)
    assert torch.equal(tokens[:, 0], expected.indices[:, 0])
    torch.testing.assert_close(probabilities, expected.values)
    torch.testing.assert_close(scores.softmax(-1).gather(1, tokens), expected.values)


@pytest.mark.parametrize(
    "weights",
    [
        Weights(torch.ones(4, 8), 5, 8),
        Weights(torch.ones(4, 9), 4, 9),
        Weights(torch.ones(8, 4).T, 4, 8),
        Weights(torch.ones(4, 8).double(), 4, 8),
        Weights(torch.ones(4, 8, device="meta"), 4, 8),
        Weights(torch.ones(4, 8, dtype=torch.uint8), 4, 8),
        Weights(torch.ones(4, 8), 4, 8, bias=torch.ones(3)),
        Weights(torch.ones(4, 8), 4, 8, exact_rows=torch.ones(3, 8)),
    ],
)
def test_no_pointer_crosses_for_a_tensor_that_does_not_fit(weights):
    with pytest.raises(ValueError, match="The core needs"):
        linear(torch.ones(2, 8), weights)


def test_no_pointer_crosses_for_a_pass_that_does_not_fit(model):
    core, spec = library.load_core(), read_decoder(model)
    decoder = BoundDecoder(core, spec, model.dtype)
    token, row = Token(3, 0, 0, 0, 1, (0, 0, 0), b"", True), RowBlocks(decoder.cache_layout)
    row.tables[0].reserve(1)
    assert decoder([token], [row]).shape == (1, tiny.VOCABULARY)
    for id_ in (-1, tiny.VOCABULARY):
        with pytest.raises(IndexError, match="outside a vocabulary"):
            decoder([token._replace(id=id_)], [row])
    changes = {"slot": 1}, {"cell": 128, "trunk_end": 129}, {"trunk_end": 0}, {"position": -1}
    for change in (*changes, {"trunk_end": -1, "ancestry": b"11"}):
        with pytest.raises(ValueError, match="does not fit"):
            decoder([token._replace(**change)], [row])
    for change in ({"embedding": torch.ones(31)}, {"checkpoint": torch.ones(1, 32)}):
        with pytest.raises(ValueError, match="The core needs"):
            decoder([token._replace(**change)], [row])
    for move in ((128, 0), (0, -1)):
        with pytest.raises(ValueError, match="A move leaves"):
            row.move([move])
    for first, shape in ((0, (2, 2, 5, 4)), (124, (2, 2, 5, 8)), (-1, (2, 2, 5, 8))):
        with pytest.raises(ValueError, match=r"The core needs keys and values|blocks lack"):
            row.write(0, first, torch.zeros(shape))
    with pytest.raises(ValueError, match="another model's"):
        BoundDecoder(core, spec, torch.bfloat16)([token], [row])
    with pytest.raises(ValueError, match="The core needs a block"):
        row.tables[0].append(torch.zeros(5, dtype=torch.uint8))
    row.tables[0].reserve(200)
    row.tables[0].drop_before(128)
    with pytest.raises(ValueError, match="does not fit the blocks"):
        decoder([token._replace(position=130, cell=130, trunk_end=131)], [row])


@pytest.mark.parametrize(
    ("layer", "change", "cause"),
    [
        (1, {"heads": 2}, "The core needs"),
        (1, {"kv_heads": 3}, "cannot share"),
        (1, {"head_size": 0}, "cannot share"),
        (1, {"head_size": 4}, "RoPE turns more"),
        (1, {"rope": 1}, "no RoPE 1"),
        (1, {"keys_from": 0}, "cannot read the keys"),
        (1, {"sinks": torch.ones(3)}, "the sinks"),
        (0, {"key_heads": 3}, "delta rule cannot"),
        (0, {"value_size": 9}, "delta rule cannot"),
        (0, {"decay_rates": torch.ones(1)}, "the decay rates"),
    ],
)
def test_no_pointer_crosses_for_a_layer_that_does_not_fit(layer, change, cause):
    spec = read_decoder(families.build("qwen3_5_text"))
    mixer = spec.layers[layer].mixer
    mixer = mixer._replace(method=mixer.method._replace(**change))
    spec.layers[layer] = spec.layers[layer]._replace(mixer=mixer)
    with pytest.raises(ValueError, match=cause):
        BoundDecoder(library.load_core(), spec, torch.float32)


def test_a_block_may_be_as_large_as_a_real_models():
    layout = CacheLayout(library.load_core(), [KeyValues(32, 128)] * 80, torch.bfloat16, True)
    row, states = RowBlocks(layout), torch.randint(99, (2, 32, 3, 128)).bfloat16()
    row.tables[0].reserve(130)
    row.write(79, 127, states)
    row.read(79, 127, found := torch.empty_like(states))
    assert torch.equal(found, states)


@pytest.mark.skipif(sys.platform != "linux", reason="it lists threads as Linux does")
def test_without_openmp_the_same_threads_serve_every_call(threads, monkeypatch):
    monkeypatch.setattr(library._openmp, "launch", None)
    threads(70)  # more than any other test has needed
    weight, tokens = torch.randn(100, 64), torch.randn(9, 64)
    counts = [len(list(Path("/proc/self/task").iterdir()))]
    for _ in range(3):
        int8_product(weight, tokens)
        counts.append(len(list(Path("/proc/self/task").iterdir())))
    assert counts[0] < counts[1] >= max(counts[2:])


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no fork")
@pytest.mark.parametrize("has_openmp", [True, False])
def test_several_threads_and_a_forked_child_can_call(threads, monkeypatch, has_openmp):
    threads(3)
    if not has_openmp:
        monkeypatch.setattr(library._openmp, "launch", None)
    weight, tokens = torch.randn(100, 64), torch.randn(9, 64)
    expected = int8_product(weight, tokens)

    def agrees(_=None):
        return torch.equal(int8_product(weight, tokens), expected)

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(agrees, range(40)))
    answers = (context := multiprocessing.get_context("fork")).Queue()
    child = context.Process(target=lambda: answers.put(agrees()), daemon=True)
    child.start()
    try:
        assert answers.get(timeout=60)
    finally:
        child.kill()


def test_a_build_that_cannot_run_here_is_refused_by_name(model, monkeypatch):
    monkeypatch.setenv("HF_AHSD_ISA", "mmx")
    with pytest.raises(ValueError, match=r"'mmx', but this CPU has only .*reference, torch"):
        tiny.ahsd(model, None, tiny.batch([3]), max_new_tokens=2)


@pytest.mark.parametrize(
    ("name", "value", "advice"),
    [
        ("_path", lambda name: library.Path(f"/no/{name}"), r"g\+\+"),
        ("VERSION", 0, "another release"),
    ],
)
def test_a_missing_core_is_explained_once(model, draft, monkeypatch, name, value, advice):
    monkeypatch.setattr(library, name, value)
    monkeypatch.setattr(library, "_choose", library.functools.cache(library._choose.__wrapped__))
    with pytest.warns(UserWarning, match=f"without its compiled CPU core.*{advice}") as caught:
        first = tiny.assert_equals_plain(model, draft, tiny.batch([5]), max_new_tokens=9)
    assert len(caught) == 1
    assert (first.ahsd_stats.kernels, first.ahsd_stats.core_forward) == ("torch", False)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "AHSD")
        tiny.assert_equals_plain(model, draft, tiny.batch([5]), max_new_tokens=9)
