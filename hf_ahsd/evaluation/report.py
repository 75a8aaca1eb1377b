"""One HTML page with the tables, the plot and the worst examples. It loads nothing."""

import re
from collections.abc import Iterator, Sequence
from importlib import resources
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jinja2

from hf_ahsd.evaluation.results.file import PLAIN, is_greedy_choice
from hf_ahsd.evaluation.results.tables import build_notes, build_opening, build_tables
from hf_ahsd.io.runs.entries import Entry
from hf_ahsd.support.aliases import Json
from hf_ahsd.support.display import COLOURS
from hf_ahsd.support.plots import BLUE, GREY, as_svg
from hf_ahsd.support.text_stream import token_texts

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_OPENINGS = {
    ".html": re.compile(rb"<!doctype html>.*default-src 'none'.*<title>AHSD on ", re.DOTALL),
    ".svg": re.compile(rb'<svg [^>]*(aria-label="|>\s*<title>)Speed-up against '),
}
_WORST_PER_CONTENDER = 3


def render_report(
    results: Json, entries: Sequence[Entry], plot: str, tokenizer: "PreTrainedTokenizerBase"
) -> str:
    template = resources.files(__package__).joinpath("report.html").read_text(encoding="utf-8")
    page = jinja2.Environment(autoescape=True).from_string(template)
    return page.render(
        results=results,
        opening=build_opening(results),
        sampled=bool(results["settings"].get("temperature")),
        has_regret=is_greedy_choice(results),
        notes=build_notes(results),
        tables=build_tables(results),
        plot=plot,
        colours=COLOURS,
        worst=list(_worst_examples(results, entries, tokenizer)),
    )


def render_plot(results: Json) -> str:
    """Speed against quality, as SVG."""
    overall = results["overall"]
    scores = [k for k in overall[PLAIN]["tasks"] if all(k in f["tasks"] for f in overall.values())]
    score = min(scores, key=lambda key: key.startswith("parses"), default=None)
    measure = score or "perplexity under the target"

    def draw(axes: Any) -> None:
        axes.axhline(1, color=GREY, linestyle="dashed")
        for number, (name, figures) in enumerate(overall.items(), 1):
            loss = 100 * figures["tasks"].get(score, figures["perplexity"])["loss"]
            speed, colour = figures["speedup"], GREY if figures["budget"] is None else BLUE
            label = f"{number}. {name}: {speed:.2f}x, {loss:+.1f}%"
            axes.plot(loss, speed, "o", color=colour, markersize=14, label=label)
            axes.text(loss, speed, number, color="white", ha="center", va="center")
        axes.set(
            xlabel=f"loss in {measure} against plain, in % (left is better)", ylabel="speed-up"
        )
        axes.margins(0.1)
        axes.set_ylim(bottom=0)
        axes.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False, markerscale=0.6)

    return as_svg(draw, f"Speed-up against the loss in {measure}", (9, max(3.6, len(overall) / 4)))


def is_rendered(path: Path) -> bool:
    """Whether the file is a report or a plot of ours."""
    with path.open("rb") as file:
        return _OPENINGS[path.suffix].match(file.read(1024)) is not None


def _worst_examples(
    results: Json, entries: Sequence[Entry], tokenizer: "PreTrainedTokenizerBase"
) -> Iterator[Json]:
    for name in results["overall"] if is_greedy_choice(results) else ():
        differing = [
            (sum(entry["outputs"][name]["regrets"]), entry)
            for entry in entries
            if not entry["error"]
            and entry["outputs"][name]["tokens"] != entry["outputs"][PLAIN]["tokens"]
        ]
        differing.sort(key=lambda item: -item[0])
        for regret, entry in differing[:_WORST_PER_CONTENDER]:
            output = entry["outputs"][name]
            texts = token_texts(tokenizer, output["tokens"], skips_special=True)
            origins = output["origins"] or ["decoded"] * len(output["tokens"])
            spans = list(zip(texts, origins, output["regrets"], strict=True))
            yield {"name": name, "regret": regret, "entry": entry, "spans": spans}
