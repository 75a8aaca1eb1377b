"""The report: what it sets against what, and the three parts of the method."""

import copy
import html
import json
import re
from pathlib import Path

import pytest

from hf_ahsd.evaluation import evaluate
from hf_ahsd.evaluation.contenders import choose_contenders
from hf_ahsd.evaluation.report import render_report
from hf_ahsd.evaluation.results import tables
from hf_ahsd.evaluation.results.ablations import ABLATIONS
from hf_ahsd.evaluation.results.questions import build_questions
from hf_ahsd.evaluation.summary import summarize
from hf_ahsd.executor.profile import Profile
from hf_ahsd.kernels.timings.curves import Costs, PassCost
from tests import tiny
from tests.commands import read_rows, run
from tests.engine.schedule.test_batches import good_for_short_rows

#: Width costs so much here that rows with unlike blocks are worth their own passes.
STEEP = Profile(Costs(PassCost((1, 101), (8.0, 108.0)), PassCost((1, 101), (0.01, 0.02))), 0, 0.75)
BUDGETS, COMPARE = [0, 0.3], ["no-buckets", "relax-only"]


@pytest.fixture(scope="module")
def folder(saved_pair, tmp_path_factory):
    STEEP.save(profile := (folder := tmp_path_factory.mktemp("report")) / "profile.json")
    evaluate(
        model=saved_pair[1],
        draft=saved_pair[3],
        data=[{"prompt": f"<b>Question</b> {number**3}"} for number in range(12)],
        max_divergence=BUDGETS,
        max_regret=1,
        compare=COMPARE,
        batch_size=12,
        max_new_tokens=40,
        profile=profile,
        device="cpu",
        output=folder,
    )
    return folder


@pytest.fixture
def results(folder):
    return json.loads((folder / "results.json").read_text())


def summarized(results, entries):
    return results | summarize(entries, choose_contenders(BUDGETS, COMPARE, has_draft=True))


def test_a_budget_gets_no_credit_for_exact_modes_gain(results, folder):
    entries = read_rows(folder / "examples.jsonl")
    for entry in entries:
        for name, output in entry["outputs"].items():
            output["seconds"] = len(output["tokens"]) / {"plain": 1, "ahsd 0": 4}.get(name, 5)
    exact, budgets = build_questions(results := summarized(results, entries))
    assert "4.00x the speed of plain decoding" in exact.answers[0]
    assert budgets.answers[0].startswith("ahsd 0.3 runs at 1.25x the speed of exact mode")
    assert tables.budget_table(results).rows[0][1] == "1.25x"


def test_each_number_lies_within_the_bracket_beside_it(results):
    number = r"([-+]?[\d.]+(?:e[-+]\d+)?)[%x]?"
    text = "\n".join(map(str, tables.main_tables(results) + tables.detail_tables(results)))
    found = [
        list(map(float, each)) for each in re.findall(rf"{number} \[{number}, {number}\]", text)
    ]
    assert len(found) > 10 and all(low <= value <= high for value, low, high in found)


def test_rows_that_say_the_same_are_merged(results):
    assert tables.distance_table(results).rows[0][0].startswith("plain, ahsd 0, ahsd 0 no-buckets")


def test_a_parting_is_shown_with_its_gap_and_the_recounts_choice(results, folder):
    entries = read_rows(folder / "examples.jsonl")
    for entry, side in zip(entries, ("plain", "plain", "ahsd 0"), strict=False):
        entry["outputs"][side]["tokens"][2] ^= 1
        entry["outputs"][side]["regrets"][2] = 0.125
    _, answer = build_questions(results := summarized(results, entries))[0].answers
    assert "9 of 12 outputs" in answer and "at most 0.12" in answer
    assert "exact mode's token in 2 of them, plain decoding's in 1" in answer
    assert "example 2, token 3" in render_report(results, entries, tiny.byte_tokenizer())


def test_the_three_parts_are_counted_and_drawn(results, folder):
    lossy, whole = results["overall"]["ahsd 0.3"], results["overall"]["ahsd 0.3 no-buckets"]
    assert sum(lossy["origins"].values()) == lossy["tokens"] and lossy["origins"]["relaxed"]
    assert results["overall"]["ahsd 0.3 relax-only"]["origins"]["bypassed"] == 0
    assert lossy["buckets"]["split"] and lossy["buckets"]["padding_saved"]
    assert whole["buckets"]["split"] == whole["buckets"]["padding_saved"] == 0
    assert (
        whole["ablation"]["name"] == "ahsd 0.3"
        and whole["against_exact"]["name"] == "ahsd 0 no-buckets"
    )
    page = (folder / "report.html").read_text()
    assert "<title>The threshold" in page and "<title>The size of each block" in page


def test_the_trace_of_buckets_is_that_of_the_passes(model):
    draft, inputs = good_for_short_rows(model), tiny.batch([100, 3, 101, 4])
    with tiny.passes_of(model) as passes:
        stats = tiny.ahsd(model, draft, inputs, profile=STEEP, max_new_tokens=30).ahsd_stats
    buckets = {}
    for block in (block for row in stats.rows for block in row.blocks):
        buckets.setdefault((block.round, block.bucket), []).append(block)
    shapes = [(len(blocks), blocks[0].width) for blocks in buckets.values()]
    assert set(shapes) <= {tuple(each.shape) for each in passes}
    assert stats.padding == sum(x.width - x.size for blocks in buckets.values() for x in blocks)
    assert stats.padding_saved > 0 and stats.buckets_to_html().startswith("<img")


def test_the_worst_outputs_are_the_worst_and_each_stands_once(folder):
    entries, page = read_rows(folder / "examples.jsonl"), (folder / "report.html").read_text()
    shown = re.findall(r"<summary>Example (\d+): ([\d.]+) nats", page)
    worst = sorted(
        (max(sum(x["regrets"]) for x in e["outputs"].values()) for e in entries), reverse=True
    )
    assert (worst := [each for each in worst[:5] if each])
    assert [float(regret) for _, regret in shown] == pytest.approx(worst, abs=0.006)
    assert 2 * len({number for number, _ in shown}) == page.count(' first" title') == 2 * len(worst)
    assert html.escape("<b>Question") in page and "<b>Question" not in page


def test_a_run_with_no_traces_gets_the_report_too(results, folder):
    entries = copy.deepcopy(read_rows(folder / "examples.jsonl"))
    for output in (output for entry in entries for output in entry["outputs"].values()):
        output.pop("gate", None), output.pop("blocks", None)
    page = render_report(summarized(results, entries), entries, tiny.byte_tokenizer())
    assert page.count("This run has no record") == 2


def test_an_export_carries_only_a_budget_that_was_measured_and_named(folder, tmp_path, capsys):
    def card(*options):
        assert run("export", tmp_path, "--results", folder, *options) == 0
        return (tmp_path / "README.md").read_text()

    assert "    max_divergence=" not in card() and "**The recommendation.**" in card()
    assert "    max_divergence=0.3,\n    max_regret=1," in (lossy := card("--max-divergence=0.3"))
    assert "This example is lossy" in lossy
    assert run("export", tmp_path, "--results", folder, "--max-divergence=0.1") == 2
    assert "They measured the budgets 0, 0.3" in capsys.readouterr().err


def test_the_manual_and_the_help_say_what_each_ablation_means(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "2000")
    with pytest.raises(SystemExit):
        run("eval", "--help")
    shown = capsys.readouterr().out
    manual = (Path(__file__).parents[2] / "docs/evaluation.md").read_text()
    assert all(x.meaning in shown and f"| `{name}` |" in manual for name, x in ABLATIONS.items())
