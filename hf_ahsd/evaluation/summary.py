"""Pools the examples into figures, each with a paired bootstrap interval against plain."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any, get_args

import numpy as np
from scipy.stats import binomtest

from hf_ahsd.config import PRECISIONS
from hf_ahsd.evaluation.contenders import Contender
from hf_ahsd.evaluation.results.file import EXACT, FEWEST_EXAMPLES, PLAIN, TOO_FEW
from hf_ahsd.evaluation.results.intervals import interval_of_rare_changes, paired_interval
from hf_ahsd.io.runs.entries import Entry
from hf_ahsd.stats import BlockTrace, Origin
from hf_ahsd.support.aliases import Json
from hf_ahsd.support.tokens import common_length

_ENOUGH_CHANGES = 10  # among the examples, for a bootstrap to know their spread
_FEWEST_CHANGES = 6  # fewer go all one way by chance more than once in twenty
_CANNOT_TELL = "cannot tell at this sample size"


@dataclass(frozen=True)
class _Measure:
    """A ratio of two sums over examples, which `parts` gives for an output beside plain's."""

    parts: Callable[[Entry, Entry], tuple[float, float]]
    higher_is_better: bool
    finish: Callable[[Any], Any] = lambda ratio: ratio
    #: Rows of a batch share one timing, so a timed measure has one sample for each batch.
    timed: bool = False
    is_score: bool = False
    may_change_rarely: bool = False


def _per_token(amount: Callable[[Entry], float]) -> Callable[[Entry, Entry], tuple[float, float]]:
    return lambda output, _: (amount(output), len(output["tokens"]))


def _score(key: str, higher_is_better: bool) -> _Measure:
    return _Measure(
        lambda out, _: (out["scores"][key], 1),
        higher_is_better,
        is_score=True,
        may_change_rarely=True,
    )


_MEASURES = {
    "tokens_per_second": _Measure(lambda o, _: (len(o["tokens"]), o["seconds"]), True, timed=True),
    "first_token_seconds": _Measure(lambda o, _: (o["first_token_seconds"], 1), False, timed=True),
    "identical": _Measure(lambda out, plain: (out["tokens"] == plain["tokens"], 1), True),
    "divergence": _Measure(_per_token(lambda out: sum(r > 0 for r in out["regrets"])), False),
    "regret": _Measure(_per_token(lambda out: sum(out["regrets"])), False),
    "perplexity": _Measure(_per_token(lambda o: o["surprise"]), False, np.exp),
}


def summarize(
    entries: Sequence[Entry], contenders: Sequence[Contender], lower_is_better: Collection[str] = ()
) -> Json:
    """Figures by contender: over all the entries that ran, and for each category."""

    def pool(own: Sequence[Entry]) -> Json:
        return {each.name: _pool(each, own, lower_is_better) for each in contenders}

    ran = [entry for entry in entries if not entry["error"]]
    if not ran:
        raise ValueError(f"No example could be run. The first failed with: {entries[0]['error']}")
    overall = pool(ran)
    for each in contenders:
        _add_details(overall[each.name], each, ran)
    categories = dict.fromkeys(entry["category"] for entry in ran if entry["category"])
    return {
        "examples": len(ran),
        "failed": len(entries) - len(ran),
        "without_reference": sum(not entry["references"] for entry in ran),
        "overall": overall,
        "by_category": {
            name: pool([entry for entry in ran if entry["category"] == name]) for name in categories
        },
    }


def _pool(contender: Contender, entries: Sequence[Entry], lower_is_better: Collection[str]) -> Json:
    name, measures = contender.name, dict(_MEASURES)
    outputs = [entry["outputs"][name] for entry in entries]
    is_lossy = bool(contender.budget) or contender.variant in PRECISIONS
    if is_lossy:
        measures["perplexity"] = replace(measures["perplexity"], may_change_rarely=True)
    figures: Json = {k: _compare(each, name, entries) for k, each in measures.items()}
    figures["tasks"] = {
        key: figure
        for key in dict.fromkeys(key for output in outputs for key in output["scores"])
        if (figure := compare_task(key, name, entries, key not in lower_is_better))
    }
    # A relative figure, so that one limit serves metrics of any scale.
    losses = [figure["loss"] for figure in (figures["perplexity"], *figures["tasks"].values())]
    tokens = sum(len(output["tokens"]) for output in outputs)
    passes = sum(output["target_passes"] for output in outputs)
    stats = [output["stats"] for output in outputs if output["stats"]]
    return figures | {
        "budget": contender.budget,
        "setting": contender.setting,
        "is_lossy": is_lossy,
        "examples": len(outputs),
        "timed_apart": sum(output.get("timed_apart", False) for output in outputs),
        "tokens": tokens,
        "speedup": figures["tokens_per_second"]["value"] / figures["tokens_per_second"]["plain"],
        "quality_loss": max(losses),
        "tokens_per_target_pass": tokens / passes if passes else None,
        "bypassed": sum(each["bypassed"] for each in stats) / tokens,
        "budget_spent": sum(each["diverged"] for each in stats) / tokens,
        "fallback": next((each["fallback"] for each in stats if each["fallback"]), None),
        "kernels": next((each.get("kernels") for each in stats), None),
        "core_unused": next((each.get("core_unused") for each in stats), None),
        "undrafted": sum(not each["draft_passes"] for each in stats),
        "draft_unused": next(filter(None, (each.get("draft_unused") for each in stats)), None),
        "cut_off": sum(output.get("cut_off", False) for output in outputs),
        "against_exact": _against_exact(contender, entries, lower_is_better),
        "peak_bytes": max(filter(None, (output["peak_bytes"] for output in outputs)), default=None),
    }


def compare_task(
    key: str,
    name: str,
    entries: Sequence[Entry],
    higher_is_better: bool = True,
    baseline: str = PLAIN,
) -> Json:
    """Over the examples on which both have the score. It is empty if there are none."""
    scored = _scored(entries, key, name, baseline)
    if not scored:
        return {}
    measure = _score(key, higher_is_better)
    about = {"examples": len(scored), "higher_is_better": higher_is_better}
    return _compare(measure, name, scored, baseline) | about


def _scored(entries: Sequence[Entry], key: str, *names: str) -> list[Entry]:
    return [x for x in entries if all(key in x["outputs"][name]["scores"] for name in names)]


def _against_exact(
    contender: Contender, entries: Sequence[Entry], lower_is_better: Collection[str]
) -> Json | None:
    """A lossy setting beside the same contender at budget 0, which stands as each "plain"."""
    name, exact = contender.name, contender.exact_mode
    if not contender.budget or exact not in entries[0]["outputs"]:
        return None
    perplexity = replace(_MEASURES["perplexity"], may_change_rarely=True)
    keys = dict.fromkeys(key for entry in entries for key in entry["outputs"][name]["scores"])
    tasks = {
        key: compare_task(key, name, entries, key not in lower_is_better, exact) for key in keys
    }
    return _speed_against(exact, name, entries) | {
        "perplexity": _compare(perplexity, name, entries, exact),
        "tasks": {key: figure for key, figure in tasks.items() if figure},
    }


def _speed_against(baseline: str, name: str, entries: Sequence[Entry]) -> Json:
    ours, theirs = (
        sum(len(each["outputs"][key]["tokens"]) for each in entries)
        / max(sum(each["outputs"][key]["target_passes"] for each in entries), 1)
        for key in (name, baseline)
    )
    speed = _compare(_MEASURES["tokens_per_second"], name, entries, baseline)
    about = {"name": baseline, "verdict": speed["verdict"], "tokens_per_second": speed}
    return about | {"saved_passes": 1 - theirs / ours}


def _add_details(figures: Json, contender: Contender, entries: Sequence[Entry]) -> None:
    """What is reported only over all the examples."""
    name, outputs = contender.name, [entry["outputs"][contender.name] for entry in entries]
    for key in ("tokens_per_second", "divergence", "regret", "perplexity"):
        figures[key]["own_interval"] = _own_interval(_MEASURES[key], name, entries)
    for key, figure in figures["tasks"].items():
        scored = _scored(entries, key, name, PLAIN)
        figure["own_interval"] = _own_interval(_score(key, True), name, scored)
    if stats := [output["stats"] for output in outputs if output["stats"]]:
        figures["origins"] = {
            origin: sum(each[origin] for each in stats) for origin in get_args(Origin)
        }
    if blocks := [
        (x["batch"], BlockTrace(*each))
        for x in entries
        for each in x["outputs"][name].get("blocks", ())
    ]:
        figures["buckets"] = {
            "rounds": len({(batch, each.round) for batch, each in blocks}),
            "split": len({(batch, each.round) for batch, each in blocks if each.bucket}),
            "tokens": sum(each.size for _, each in blocks),
            "padding": sum(each.width - each.size for _, each in blocks),
            "padding_saved": sum(each.widest - each.width for _, each in blocks),
        }
    if contender.ablation is not None:
        whole = _speed_against(contender.whole_method, name, entries)
        figures["ablation"] = {"part": contender.ablation, **whole}
    if name == EXACT:
        figures["partings"] = list(filter(None, (_parting(entry) for entry in entries)))


def _parting(entry: Entry) -> Json | None:
    """Where exact mode's text leaves plain decoding's, and how the recount judges that."""
    plain, exact = (entry["outputs"][name] for name in (PLAIN, EXACT))
    if (at := common_length(plain["tokens"], exact["tokens"])) == min(
        len(plain["tokens"]), len(exact["tokens"])
    ):
        return None
    lead = plain["regrets"][at] - exact["regrets"][at]
    prefers = EXACT if lead > 0 else PLAIN if lead < 0 else None
    return {"example": entry["index"], "token": at, "gap": abs(lead), "recount_prefers": prefers}


def _own_interval(measure: _Measure, name: str, entries: Sequence[Entry]) -> list[float]:
    """That of the value itself, and not of its difference from another's."""
    amounts, counts = _samples(measure, name, entries, PLAIN)[:, 0].T
    if measure.is_score and np.isin(amounts, (0, 1)).all():  # a bootstrap would be sure of 0 of 10
        return list(
            map(float, binomtest(int(amounts.sum()), len(amounts)).proportion_ci(method="wilson"))
        )
    if np.ptp(ratios := amounts / counts) == 0:
        return [float(measure.finish(ratios[0]))] * 2
    return list(paired_interval(lambda a, b: measure.finish(a / b), [amounts, counts]))


def _samples(measure: _Measure, name: str, entries: Sequence[Entry], baseline: str) -> np.ndarray:
    """[independent sample, contender or baseline, numerator or denominator]"""
    sums: dict[int | str, np.ndarray] = defaultdict(lambda: np.zeros((2, 2)))
    for entry in entries:
        output, plain = entry["outputs"][name], entry["outputs"][baseline]
        sample = entry["batch" if measure.timed else "index"]
        sums[sample] += [measure.parts(output, plain), measure.parts(plain, plain)]
    return np.stack(list(sums.values()))


def _compare(measure: _Measure, name: str, entries: Sequence[Entry], baseline: str = PLAIN) -> Json:
    parts = _samples(measure, name, entries, baseline)
    sums = parts.sum(0)
    value, plain = measure.finish(sums[:, 0] / sums[:, 1]).tolist()
    low = high = 0.0
    if not np.array_equal(parts[:, 0], parts[:, 1]):
        columns = list(parts.reshape(-1, 4).T)
        finish = measure.finish
        low, high = paired_interval(lambda a, b, c, d: finish(a / b) - finish(c / d), columns)
    spread = {}
    if name != baseline and measure.may_change_rarely:
        pairs = measure.finish(parts[..., 0] / parts[..., 1])
        spread = _spread(pairs, measure, abs(plain) or 1)
        if wider := _allowing_for_rare_changes(pairs, measure):
            low, high = min(low, wider[0]), max(high, wider[1])

    if len(parts) < FEWEST_EXAMPLES:
        verdict = TOO_FEW
    elif low <= 0 <= high:
        verdict = "same" if low == high else _CANNOT_TELL
    elif np.count_nonzero((parts[:, 0] != parts[:, 1]).any(1)) < _FEWEST_CHANGES:
        verdict = _CANNOT_TELL
    else:
        verdict = "better" if (low > 0) == measure.higher_is_better else "worse"

    def as_loss(change: float) -> float:
        drop = -change if measure.higher_is_better else change
        return drop / abs(plain) if plain else math.copysign(bool(drop), drop)

    return {
        "value": value,
        "plain": plain,
        "interval": [low, high],
        "verdict": verdict,
        "loss": as_loss(value - plain) + 0.0,  # which turns -0.0 into 0.0
        "worst_loss": max(as_loss(low), as_loss(high)) + 0.0,
        **spread,
    }


def _allowing_for_rare_changes(pairs: np.ndarray, measure: _Measure) -> tuple[float, float] | None:
    changes, is_binary = pairs[:, 0] - pairs[:, 1], np.isin(pairs, (0, 1)).all()
    if not is_binary and np.count_nonzero(changes) >= _ENOUGH_CHANGES:
        return None
    return interval_of_rare_changes(changes, _size_of_a_change(pairs, measure))


def _size_of_a_change(pairs: np.ndarray, measure: _Measure) -> float:
    """A score can swing over its whole scale. Perplexity has none, but varies between examples."""
    return float(max(np.abs(pairs).max(), 1) if measure.is_score else pairs[:, 1].std())


def _spread(pairs: np.ndarray, measure: _Measure, scale: float) -> dict[str, float]:
    """Deviations as shares of plain's value, which tell how the interval shrinks with more
    examples.
    """
    changes = pairs[:, 0] - pairs[:, 1]
    stays_rare = np.isin(pairs, (0, 1)).all() or not changes.any()
    unseen = _size_of_a_change(pairs, measure) if stays_rare else 0.0
    return {"deviation": float(changes.std()) / scale, "unseen_change": unseen / scale}
