"""Intervals for rare changes, the strict check and the recommendation."""

import re

import numpy as np
import pytest

from hf_ahsd.evaluation import summary
from hf_ahsd.evaluation.contenders import choose_contenders
from hf_ahsd.evaluation.results import intervals
from hf_ahsd.evaluation.results.verdict import failures, recommendation


def output(score, seconds=1.0, passes=4):
    figures = {
        "tokens": [1] * 8,
        "regrets": [0.0] * 8,
        "surprise": 8.0,
        "scores": {"accuracy": score},
    }
    times = {"seconds": seconds, "first_token_seconds": 0.1, "target_passes": passes}
    return figures | times | {"stats": None, "peak_bytes": None}


def results_of(outputs):
    common = {"error": None, "category": None, "references": ["a"]}
    entries = [{"index": n, "batch": n, "outputs": x, **common} for n, x in enumerate(outputs)]
    contenders = choose_contenders([0, 0.1], (), has_draft=True)
    return summary.summarize(entries, [each for each in contenders if each.name in outputs[0]])


def strict_passes(count, lost, gained, trials):
    """Plain is right on 60% of the examples. These shares of all examples then change."""
    rng, passes = np.random.default_rng(count), 0
    shares = [0.6 - lost, lost, gained, 0.4 - gained]
    for _ in range(trials):
        pairs = [((1, 1), (1, 0), (0, 1), (0, 0))[kind] for kind in rng.choice(4, count, p=shares)]
        entries = [
            {"index": n, "outputs": {"plain": output(a), "ahsd 0.1": output(b)}}
            for n, (a, b) in enumerate(pairs)
        ]
        task = summary.compare_task("accuracy", "ahsd 0.1", entries)
        figures = {"perplexity": {"worst_loss": 0}, "tasks": {"accuracy": task}, "examples": count}
        figures |= {"fallback": None, "quality_loss": task["loss"], "budget": 0.1, "is_lossy": True}
        passes += not failures({"overall": {"ahsd 0.1": figures}}, 0.01, strict=True)
    return passes / trials


@pytest.mark.parametrize("count", [10, 50, 200])
@pytest.mark.parametrize("gained", [0, 0.1], ids=["only losses", "changes both ways"])
def test_strict_seldom_passes_a_true_loss_of_five_points(count, gained, monkeypatch):
    monkeypatch.setattr(intervals, "_RESAMPLES", 100)
    assert strict_passes(count, 0.05 + gained, gained, trials=200) <= 0.05


def test_strict_passes_a_large_sample_with_no_loss(monkeypatch):
    monkeypatch.setattr(intervals, "_RESAMPLES", 100)
    assert strict_passes(1000, 0, 0, trials=2) == 1


def test_no_change_in_ten_examples_rules_little_out():
    results = results_of([{"plain": output(n % 2), "ahsd 0.1": output(n % 2)} for n in range(10)])
    figure = results["overall"]["ahsd 0.1"]["tasks"]["accuracy"]
    assert figure["interval"] == pytest.approx([-0.278, 0.278], abs=1e-3)  # Wilson's, for 0 of 10
    assert figure["verdict"].startswith("cannot tell")
    assert not failures(results, 0.01, strict=False)
    assert "may lose up to" in failures(results, 0.01, strict=True)[0]


@pytest.mark.parametrize(
    ("exact", "lossy", "start"),
    [
        (output(1, 0.5), output(1, 0.4, passes=3), "Use max_divergence=0.1: 2.50x"),
        (output(1, 0.5), output(1, 0.4), "Use max_divergence=0: 2.00x"),
        (output(1, 0.5), output(0, 0.4, passes=3), "Use max_divergence=0: 2.00x"),
        (output(1, 1.1), output(1, 1.1), "Keep plain decoding"),
    ],
    ids=["a gain", "no fewer passes", "a loss", "no gain at all"],
)
def test_the_recommendation(exact, lossy, start):
    results = results_of([{"plain": output(1), "ahsd 0": exact, "ahsd 0.1": lossy}] * 500)
    assert recommendation(results).startswith(start)


def test_a_budget_that_saves_one_pass_in_77_is_not_recommended():
    outputs = {"plain": output(1), "ahsd 0": output(1, 0.5, 77), "ahsd 0.1": output(1, 0.4, 76)}
    assert recommendation(results_of([outputs] * 500)).startswith("Use max_divergence=0: ")


def test_a_sample_that_cannot_bound_the_loss_says_how_large_one_would_have_to_be():
    outputs = {"plain": output(1), "ahsd 0": output(1, 0.5), "ahsd 0.1": output(1, 0.4, passes=3)}
    advice = recommendation(results_of([outputs] * 10))
    assert advice.startswith("Use max_divergence=0: ")
    needed = int(re.search(r"10 examples cannot bound .* would take about (\d+)", advice)[1])
    for count, budget in ((needed, "0.1"), (int(0.9 * needed), "0")):
        assert recommendation(results_of([outputs] * count)).startswith(
            f"Use max_divergence={budget}: "
        )


def test_a_lossy_setting_cannot_pass_on_zero_against_zero():
    results = results_of([{name: output(0) for name in ("plain", "ahsd 0", "ahsd 0.1")}] * 12)
    assert failures(results, 0.01, strict=False) == [
        "ahsd 0.1 cannot be checked, since plain decoding scores 0 on the task."
    ]
