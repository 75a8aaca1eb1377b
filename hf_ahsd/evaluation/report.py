"""One HTML page that loads nothing: two questions, the method's parts, and the worst outputs."""

import re
from collections.abc import Iterator, Sequence
from importlib import resources
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import jinja2

from hf_ahsd.evaluation.plot import PANEL_INCHES, panels_for
from hf_ahsd.evaluation.results import tables
from hf_ahsd.evaluation.results.comparisons import with_budget, without_budget
from hf_ahsd.evaluation.results.file import EXACT, PLAIN, is_greedy_choice
from hf_ahsd.evaluation.results.notes import build_notes
from hf_ahsd.evaluation.results.questions import build_advice, build_questions
from hf_ahsd.io.runs.entries import Entry
from hf_ahsd.stats import TokenTrace
from hf_ahsd.support.aliases import Json
from hf_ahsd.support.display import COLOURS
from hf_ahsd.support.text_stream import token_texts
from hf_ahsd.support.tokens import common_length
from hf_ahsd.support.trace_plots import bucket_plot, threshold_plot

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_OPENINGS = {
    ".html": re.compile(rb"<!doctype html>.*default-src 'none'.*<title>AHSD on ", re.DOTALL),
    ".svg": re.compile(rb'<svg [^>]*(aria-label="|>\s*<title>)Speed-up against '),
}
_MOST_WORST, _MOST_COURSES, _MOST_PARTINGS = 5, 4, 20


class Picture(NamedTuple):
    caption: str
    svg: str


def render_report(
    results: Json, entries: Sequence[Entry], tokenizer: "PreTrainedTokenizerBase"
) -> str:
    template = resources.files(__package__).joinpath("report.html").read_text(encoding="utf-8")
    page = jinja2.Environment(autoescape=True).from_string(template)
    ran = [entry for entry in entries if not entry["error"]]
    groups = without_budget(results), with_budget(results)
    return page.render(
        results=results,
        tables=tables,
        questions=build_questions(results),
        advice=build_advice(results),
        notes=build_notes(results),
        panels=[[panel.svg() for panel in panels_for(group)] for group in groups],
        partings=_partings(results, ran, tokenizer),
        courses=list(_threshold_courses(results, ran))[:_MOST_COURSES],
        buckets=_buckets(results, ran),
        has_regret=is_greedy_choice(results),
        colours=COLOURS,
        worst=_worst_outputs(results, ran, tokenizer) if is_greedy_choice(results) else [],
    )


def is_rendered(path: Path) -> bool:
    """Whether the file is a report or a plot of ours."""
    with path.open("rb") as file:
        return _OPENINGS[path.suffix].match(file.read(1024)) is not None


def _partings(
    results: Json, entries: Sequence[Entry], tokenizer: "PreTrainedTokenizerBase"
) -> tables.Table:
    """The widest gaps come first."""
    by_number, rows = {entry["index"]: entry["outputs"] for entry in entries}, []
    partings = (
        results["overall"].get(EXACT, {}).get("partings", ()) if is_greedy_choice(results) else ()
    )
    for each in sorted(partings, key=lambda each: -each["gap"])[:_MOST_PARTINGS]:
        number, at = each["example"], each["token"]
        words = [
            repr(tokenizer.decode(by_number[number][name]["tokens"][at])) for name in (PLAIN, EXACT)
        ]
        verdict = each["recount_prefers"] or "neither"
        rows.append([f"example {number}, token {at + 1}", *words, f"{each['gap']:.3f}", verdict])
    header = ["", PLAIN, EXACT, "gap in nats", "the recount prefers"]
    return tables.Table("Where exact mode parts from plain decoding", header, rows)


def _threshold_courses(results: Json, entries: Sequence[Entry]) -> Iterator[Picture]:
    """For each budget, the answer in which the threshold took the most values."""
    for name, figures in results["overall"].items():
        if figures.get("ablation", {}).get("part") not in (None, "fixed-threshold"):
            continue
        if traced := [entry for entry in entries if entry["outputs"][name].get("gate")]:
            entry = max(traced, key=lambda x: len({each[0] for each in x["outputs"][name]["gate"]}))
            output = entry["outputs"][name]
            places = zip(output["tokens"], output["origins"], output["gate"], strict=False)
            trace = [
                TokenTrace(token, origin, confidence, threshold, draft_was_right=was_right)
                for token, origin, (threshold, confidence, was_right) in places
            ]
            if any(each.confidence is not None for each in trace):
                yield Picture(
                    f"{name}, example {entry['index']}", threshold_plot(trace, PANEL_INCHES)
                )


def _buckets(results: Json, entries: Sequence[Entry]) -> Picture | None:
    """The batch in which buckets saved the most padding."""
    batches: dict[tuple[str, object], list[Entry]] = {}
    for name in results["overall"]:
        for entry in entries:
            if entry["outputs"][name].get("blocks"):
                batches.setdefault((name, entry["batch"]), []).append(entry["outputs"][name])
    if not batches:
        return None
    key = max(batches, key=lambda key: sum(x["stats"]["padding_saved"] for x in batches[key]))
    svg = bucket_plot([output["blocks"] for output in batches[key]], PANEL_INCHES)
    return Picture(f"The first rounds of a batch under {key[0]}", svg)


def _worst_outputs(
    results: Json, entries: Sequence[Entry], tokenizer: "PreTrainedTokenizerBase"
) -> list[Json]:
    """For each example, AHSD's output with the most regret, of those that left their baseline."""
    baselines = {name: PLAIN for name, x in results["overall"].items() if x["budget"] is not None}
    baselines |= {each.name: each.baseline for each in with_budget(results)}
    found = []
    for entry in entries:
        outputs = entry["outputs"]
        others = [
            x
            for x, baseline in baselines.items()
            if outputs[x]["tokens"] != outputs[baseline]["tokens"]
        ]
        regrets = {name: sum(outputs[name]["regrets"]) for name in others}
        if any(regrets.values()):
            found.append((regrets[name := max(regrets, key=regrets.__getitem__)], name, entry))
    found.sort(key=lambda each: -each[0])
    return [
        {"regret": regret, **_beside_baseline(entry, name, baselines[name], tokenizer)}
        for regret, name, entry in found[:_MOST_WORST]
    ]


def _beside_baseline(
    entry: Entry, name: str, baseline: str, tokenizer: "PreTrainedTokenizerBase"
) -> Json:
    outputs, sides = entry["outputs"], []
    for own in (outputs[baseline], outputs[name]):
        texts = token_texts(tokenizer, own["tokens"], skips_special=False)
        origins = own["origins"] or ["decoded"] * len(own["tokens"])
        names = [each for each, output in outputs.items() if output["tokens"] == own["tokens"]]
        sides.append((", ".join(names), list(zip(texts, origins, own["regrets"], strict=False))))
    first = common_length(outputs[baseline]["tokens"], outputs[name]["tokens"])
    return {"entry": entry, "sides": sides, "first_difference": first}
