"""Pools the examples into figures, each with a paired bootstrap interval against plain greedy."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from hf_ahsd.data.journal import Entry
from hf_ahsd.evaluation.metrics import LOWER_IS_BETTER
from hf_ahsd.results.file import FEWEST_EXAMPLES, PLAIN, TOO_FEW

_RESAMPLES = 2000


@dataclass(frozen=True)
class _Measure:
    """A ratio of two sums over examples, which `parts` gives for an output beside plain's."""

    parts: Callable[[Entry, Entry], tuple[float, float]]
    higher_is_better: bool
    finish: Callable[[Any], Any] = lambda ratio: ratio
    #: Rows of a batch share one timing, so a timed measure has one sample for each batch.
    timed: bool = False


def _per_token(amount: Callable[[Entry], float]) -> Callable[[Entry, Entry], tuple[float, float]]:
    return lambda output, _: (amount(output), len(output["tokens"]))


_MEASURES = {
    "tokens_per_second": _Measure(
        lambda out, _: (len(out["tokens"]), out["seconds"]), True, timed=True
    ),
    "first_token_seconds": _Measure(
        lambda out, _: (out["first_token_seconds"], 1), False, timed=True
    ),
    "identical": _Measure(lambda out, plain: (out["tokens"] == plain["tokens"], 1), True),
    "divergence": _Measure(_per_token(lambda out: sum(r > 0 for r in out["regrets"])), False),
    "regret": _Measure(_per_token(lambda out: sum(out["regrets"])), False),
    "perplexity": _Measure(_per_token(lambda out: out["surprise"]), False, np.exp),
}


def summarize(entries: Sequence[Entry]) -> dict[str, Any]:
    """Figures by contender: over all the entries that ran, and for each category."""
    ran = [entry for entry in entries if not entry["error"]]
    if not ran:
        raise ValueError(f"No example could be run. The first failed with: {entries[0]['error']}")
    categories = dict.fromkeys(entry["category"] for entry in ran if entry["category"])
    return {
        "examples": len(ran),
        "failed": len(entries) - len(ran),
        "overall": _pool(ran),
        "by_category": {
            name: _pool([entry for entry in ran if entry["category"] == name])
            for name in categories
        },
    }


def _pool(entries: Sequence[Entry]) -> dict[str, Any]:
    return {name: _pool_contender(name, entries) for name in entries[0]["outputs"]}


def _pool_contender(name: str, entries: Sequence[Entry]) -> dict[str, Any]:
    outputs = [entry["outputs"][name] for entry in entries]
    figures: dict[str, Any] = {
        key: _compare(measure, name, entries) for key, measure in _MEASURES.items()
    }
    figures["tasks"] = {
        key: _compare_task(key, name, entries)
        for key in dict.fromkeys(key for output in outputs for key in output["scores"])
    }
    # A relative figure, so that one limit serves metrics of any scale.
    losses = [figure["loss"] for figure in (figures["perplexity"], *figures["tasks"].values())]
    tokens = sum(len(output["tokens"]) for output in outputs)
    passes = sum(output["target_passes"] for output in outputs)
    stats = [output["stats"] for output in outputs if output["stats"]]
    return figures | {
        "examples": len(outputs),
        "tokens": tokens,
        "speedup": figures["tokens_per_second"]["value"] / figures["tokens_per_second"]["plain"],
        "quality_loss": max(losses),
        "tokens_per_target_pass": tokens / passes if passes else None,
        "bypassed": sum(each["bypassed"] for each in stats) / tokens,
        "budget_spent": sum(each["diverged"] for each in stats) / tokens,
        "fallback": next((each["fallback"] for each in stats if each["fallback"]), None),
        "peak_bytes": max(filter(None, (output["peak_bytes"] for output in outputs)), default=None),
    }


def _compare_task(key: str, name: str, entries: Sequence[Entry]) -> dict[str, Any]:
    measure = _Measure(
        lambda out, _: (out["scores"][key], 1), key.partition(".")[0] not in LOWER_IS_BETTER
    )
    scored = [
        entry
        for entry in entries
        if all(key in entry["outputs"][each]["scores"] for each in (name, PLAIN))
    ]
    return _compare(measure, name, scored)


def _samples(measure: _Measure, name: str, entries: Sequence[Entry]) -> np.ndarray:
    """[independent sample, contender or plain, numerator or denominator]"""
    sums: dict[int, np.ndarray] = defaultdict(lambda: np.zeros((2, 2)))
    for entry in entries:
        output, plain = entry["outputs"][name], entry["outputs"][PLAIN]
        sample = entry["batch" if measure.timed else "index"]
        sums[sample] += [measure.parts(output, plain), measure.parts(plain, plain)]
    return np.stack(list(sums.values()))


def _compare(measure: _Measure, name: str, entries: Sequence[Entry]) -> dict[str, Any]:
    parts = _samples(measure, name, entries)
    rng = np.random.default_rng(0)
    resampled = [parts[rng.integers(len(parts), size=len(parts))].sum(0) for _ in range(_RESAMPLES)]
    sums = np.stack([parts.sum(0), *resampled])
    values = measure.finish(sums[..., 0] / sums[..., 1])
    value, plain = values[0].tolist()
    low, high = np.quantile(values[1:, 0] - values[1:, 1], [0.025, 0.975]).tolist()

    if len(parts) < FEWEST_EXAMPLES:
        verdict = TOO_FEW
    elif low <= 0 <= high:
        verdict = "same" if low == high else "cannot tell at this sample size"
    else:
        verdict = "better" if (low > 0) == measure.higher_is_better else "worse"
    drop = plain - value if measure.higher_is_better else value - plain
    return {
        "value": value,
        "plain": plain,
        "interval": [low, high],
        "verdict": verdict,
        "loss": drop / abs(plain) if plain else math.copysign(bool(drop), drop),
    }
