"""Estimates of a pass, and the timings that they rest on."""

import time

import pytest
import torch
from torch import nn

from hf_ahsd.executor import costs as estimate
from hf_ahsd.frontend.planning.toy_models import is_toy
from hf_ahsd.kernels.timings import machine, timing
from hf_ahsd.kernels.timings.curves import PassCost
from hf_ahsd.kernels.timings.timing import WIDTHS
from hf_ahsd.support.workload import Workload
from tests import tiny


@pytest.fixture
def measure(tmp_path, monkeypatch):
    """Asks for a figure as a new process would. Measuring it gives 1.01, then 2.02, and so on."""
    monkeypatch.setenv("HF_AHSD_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(machine, "_disturbed", {})
    monkeypatch.setattr(machine, "_QUIET_SHARE", 0)  # whatever else this machine is doing
    runs = []

    def ask(new_process=True):
        if new_process:
            monkeypatch.setattr(machine, "_known", {})
        return machine.measured("kernel", 1, lambda: runs.append(1) or [1.01 * len(runs)])

    return ask


def test_a_timing_is_rounded_and_kept_for_each_thread_count(measure, monkeypatch):
    assert measure() == measure() == [1]
    monkeypatch.setattr(torch, "get_num_threads", lambda: 99)
    assert measure() == [2]
    machine.forget_measurements()
    assert measure(new_process=False) != [2]


@pytest.mark.parametrize(
    "damage", [b"", b"\xff[", b"[1, 2]", b"[0]", b"[NaN]", b'["1"]', b"7", b'{"a": 1}', b"[" * 9999]
)
def test_a_damaged_timing_is_taken_again(measure, tmp_path, damage):
    measure()
    [file] = tmp_path.rglob("*.json")
    file.write_bytes(damage)
    assert measure() == measure() == [2]


def test_with_no_place_to_write_a_process_measures_once(measure, tmp_path):
    (tmp_path / "cache").write_text("a file")
    assert measure() == measure(new_process=False) == [1]


def test_a_timing_from_a_busy_machine_serves_only_until_it_is_quiet(measure, tmp_path, monkeypatch):
    monkeypatch.setattr(machine, "_SECONDS_BETWEEN_CHECKS", -1)
    monkeypatch.setattr(machine, "is_quiet", lambda: False)
    assert measure() == measure(new_process=False) == [1]
    assert machine.has_disturbed_timings()
    assert not list(tmp_path.rglob("*.json"))
    monkeypatch.setattr(machine, "is_quiet", lambda: True)
    assert measure(new_process=False) == measure() == [2]
    assert not machine.has_disturbed_timings()


def test_a_timing_whose_thread_had_to_wait_is_not_stored(measure, tmp_path, monkeypatch):
    monkeypatch.setattr(machine, "_QUIET_SHARE", 0.75)
    monkeypatch.setattr(machine, "is_quiet", lambda: True)
    assert machine.measured("kernel", 1, lambda: time.sleep(0.2) or [1.0]) == [1]
    assert not list(tmp_path.rglob("*.json"))


def test_a_slow_first_round_does_not_set_a_kernels_timing(monkeypatch):
    widths_seen, widths_run = set(), []

    def milliseconds(run):
        run()
        is_warm = widths_run[-1] in widths_seen
        widths_seen.add(widths_run[-1])
        return 10 if is_warm else 40

    def build(weight):
        return lambda inputs: widths_run.append(len(inputs))

    monkeypatch.setattr(timing, "milliseconds", milliseconds)
    monkeypatch.setattr(timing, "measured", lambda name, count, measure: measure())
    cost = timing.kernel_cost("kernel", "huge", torch.bfloat16, build)
    assert cost(128) == pytest.approx(cost(1))


def test_measuring_leaves_the_random_stream_alone(measure):
    model = tiny.build()
    before = torch.get_rng_state()
    assert estimate.estimate_cost(model)(1) > 0
    assert torch.equal(torch.get_rng_state(), before)


@pytest.fixture
def products(monkeypatch):
    """The estimate for products alone, with a kernel that streams for 100 ms and adds 1 a token."""
    curve = PassCost(WIDTHS, tuple(99.0 + width for width in WIDTHS))
    monkeypatch.setattr(estimate, "stock_cost", lambda *_: curve)
    monkeypatch.setattr(estimate, "takes_our_products", lambda _: False)
    monkeypatch.setattr(estimate, "dispatch_cost", lambda: 0)
    return estimate.estimate_cost


def large():
    return tiny.build(hidden_size=256, intermediate_size=4096)


def linear_layers(model):
    return [layer for layer in model.modules() if isinstance(layer, nn.Linear)]


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:.*quantize")
def test_weights_count_however_they_are_stored(products):
    model, in_buffers, four_bits = large(), large(), large()
    for layer in linear_layers(in_buffers):
        layer.register_buffer("weight", layer._parameters.pop("weight").detach())
    for layer in linear_layers(four_bits):
        packed = torch.zeros(layer.weight.numel() // 2, 1, dtype=torch.uint8)
        layer.weight = nn.Parameter(packed, requires_grad=False)
    dynamic = torch.ao.quantization.quantize_dynamic(model, {nn.Linear})
    for each in (in_buffers, four_bits, dynamic):
        assert Workload.of(each).weights == Workload.of(model).weights
        assert not is_toy(each)
    assert Workload.of(dynamic).bytes == Workload.of(model).bytes / 4
    assert products(in_buffers) == products(model)
    full, small = products(model), products(four_bits)
    assert small(1) == pytest.approx(full(1) / 8)
    assert small(128) - small(1) == pytest.approx(full(128) - full(1), rel=0.05)


def test_a_pass_pays_only_for_the_experts_that_its_tokens_reach(products):
    sparse, dense = (
        products(tiny.build("mixtral", num_local_experts=64, num_experts_per_tok=active))
        for active in (2, 64)
    )
    assert sparse(1) < dense(1) / 15
    assert 4 * sparse(1) < sparse(8) < dense(8) / 3


def test_prefill_attention_grows_with_the_square_of_the_text_except_in_windows(products):
    full, half_windowed = products(tiny.build("qwen3")), products(tiny.build("qwen2"))
    whole = full.prefill_attention(0, 200)
    assert whole == pytest.approx(4 * full.prefill_attention(0, 100))
    assert whole == pytest.approx(2 * half_windowed.prefill_attention(0, 200))
    assert full.prefill_attention(100, 200) > whole / 2


def test_one_slow_width_does_not_raise_the_widths_after_it():
    curve = PassCost((1, 2, 3, 4, 8, 16), (10, 20, 40, 20, 18, 30)).rising()
    assert curve.milliseconds == pytest.approx((10, 20, 26, 26, 26, 30), rel=0.02)
    assert list(curve.milliseconds) == sorted(set(curve.milliseconds))
