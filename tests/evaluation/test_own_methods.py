"""The user's own gates, generators and metrics, and an evaluation that grows."""

import importlib
import math
import sys

import datasets
import evaluate as metrics
import pytest
import torch
from transformers.generation.candidate_generator import PromptLookupCandidateGenerator

import hf_ahsd
from hf_ahsd import AHSDConfig, ConfidenceGate
from hf_ahsd.evaluation import evaluate
from hf_ahsd.evaluation.metrics import TaskScorer
from hf_ahsd.evaluation.results.notes import build_notes
from hf_ahsd.evaluation.trial import Trial
from tests import tiny
from tests.commands import read_rows

GATE = """
import hf_ahsd

class Gate(hf_ahsd.ConfidenceGate):
    def confidence(self, input_ids, scores):
        return scores.new_full((len(scores),), {})
"""


class Bold(ConfidenceGate):
    def confidence(self, input_ids, scores):
        return torch.ones(len(scores))


@pytest.fixture
def options(saved_pair, tmp_path):
    tiny.PROFILE.save(profile := tmp_path / "profile.json")
    return {
        "model": saved_pair[1],
        "draft": saved_pair[3],
        "data": [{"prompt": f"Row {at}", "answer": "a"} for at in range(4)],
        "profile": profile,
        "max_new_tokens": 12,
        "batch_size": 2,
        "max_divergence": 0,
        "output": tmp_path / "out",
    }


@pytest.fixture
def ran(monkeypatch):
    """Each contender that runs, with the prompt."""
    found, run = set(), Trial.run

    def noting(trial, contenders, batch):
        found.update((each.name, case.example.prompt) for each in contenders for case in batch)
        return run(trial, contenders, batch)

    monkeypatch.setattr(Trial, "run", noting)
    return found


def test_methods_race_under_their_names(options):
    methods = {
        "<b>old $x$": {"gate": Bold(0.5), "max_divergence": 0.5},
        "ngrams": PromptLookupCandidateGenerator(max_length=99),
        "chains": AHSDConfig(adaptive_blocks=False),
    }
    results = evaluate(**options, methods=methods, max_quality_loss=0)
    plain, exact, bold, ngrams, chains = results["overall"].values()
    assert list(results["overall"])[2:] == list(methods)
    assert bold["bypassed"] > 0 == exact["bypassed"]
    assert [each["budget"] for each in (plain, bold, chains)] == [None, 0.5, 0]
    assert ngrams["identical"]["value"] == chains["identical"]["value"] == 1
    assert len({each["tokens_per_target_pass"] for each in (exact, ngrams, chains)}) == 3
    [failure] = results["check"]["failures"]
    assert failure.startswith("<b>old $x$ loses")
    for name in ("report.html", "plot.svg"):
        text = (options["output"] / name).read_text()
        assert "&lt;b&gt;old $x$" in text
        assert "<b>old" not in text


def test_a_gate_and_a_config_apply_at_each_budget(options):
    options |= {"max_divergence": [0, 0.5], "ahsd_config": AHSDConfig(relax=False)}
    results = evaluate(**options, gate=Bold(0.5))
    assert results["overall"]["ahsd 0.5"]["bypassed"] > 0.3
    assert "Each budget ran with the gate Bold." in build_notes(results)
    rows = read_rows(options["output"] / "examples.jsonl")
    assert not any(row["outputs"]["ahsd 0.5"]["stats"]["relaxed"] for row in rows)


@pytest.mark.parametrize(
    ("methods", "message"),
    [
        ({"plain": AHSDConfig()}, "is taken"),
        ({"a": {"gates": None}}, "has no `gates`"),
        ({"a": Bold}, "gate must be a ConfidenceGate"),
        ([Bold()], "dict by name"),
    ],
)
def test_a_bad_method_is_named_before_a_model_loads(options, methods, message):
    with pytest.raises(ValueError, match=message):
        evaluate(**options | {"model": "/no/such/model"}, methods=methods)


def test_only_what_is_new_runs(options, ran):
    def length(text):
        return len(text)

    def again(**changes):
        ran.clear()
        options.update(changes)
        return evaluate(**options)

    prompts = [row["prompt"] for row in options["data"]]
    first = again()
    assert (
        "length"
        in again(metric=[length, "chrf"], reference_column="answer")["overall"]["plain"]["tasks"]
    )
    assert not ran
    results = again(max_divergence=[0, 0.3])
    assert ran == {("ahsd 0.3", prompt) for prompt in prompts}
    assert results["overall"]["ahsd 0"]["speedup"] == first["overall"]["ahsd 0"]["speedup"]
    assert any("not timed in turn with plain decoding: ahsd 0.3" in n for n in build_notes(results))
    assert list(again(max_divergence=0, limit=1)["overall"]) == ["plain", "ahsd 0"]
    assert again(max_divergence=[0, 0.3], limit=None) == results
    assert not ran
    assert again(data=[{"prompt": "New"}, *options["data"]])["examples"] == 5
    assert ran == {(name, "New") for name in results["overall"]}


def test_an_edited_gate_runs_again_and_the_same_one_does_not(options, ran, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    for confidence, threshold, runs in ((0.0, 0.5, 1), (0.0, 0.5, 0), (1.0, 0.5, 1), (1.0, 1, 1)):
        (tmp_path / "own_gate.py").write_text(GATE.format(confidence))
        importlib.invalidate_caches()
        monkeypatch.delitem(sys.modules, "own_gate", raising=False)
        gate = importlib.import_module("own_gate").Gate(threshold)
        ran.clear()
        figures = evaluate(**options, methods={"mine": gate})["overall"]["mine"]
        assert (("mine", "Row 0") in ran) == runs
        assert (figures["bypassed"] > 0) == (confidence > threshold)


def test_lower_may_be_better_and_a_score_may_be_missing(options):
    def faults(text, reference):
        return math.nan if reference == "skip" else sum(text.encode())

    faults.lower_is_better = True
    options["data"][0]["answer"] = "skip"
    results = evaluate(**options, metric=faults, reference_column="answer", compare="draft")
    figure = results["overall"]["draft"]["tasks"]["faults"]
    assert figure["loss"] == pytest.approx(figure["value"] / figure["plain"] - 1) != 0
    assert any("as few as 3 examples" in note for note in build_notes(results))


def test_combined_modules_and_those_without_references():
    class Size(metrics.Measurement):
        lower_is_better = ("characters",)

        def _info(self):
            features = datasets.Features({"data": datasets.Value("string")})
            return metrics.MeasurementInfo(description="", citation="", features=features)

        def _compute(self, data):
            return {"characters": len(data[0]), "words": len(data[0].split())}

    class Other(Size):
        lower_is_better = False

    scorer = TaskScorer([metrics.combine([Size(), Other()])], (), references=set())
    assert list(scorer("a bc", []).values()) == [4, 2, 4, 2]
    assert scorer.lower_is_better == {"size.characters"}


def test_enable_takes_a_gate(model, draft):
    arguments = {**tiny.batch([5]), "max_new_tokens": 12, "return_dict_in_generate": True}
    with hf_ahsd.enable(
        model, draft, gate=(gate := Bold(0.5)), profile=tiny.PROFILE, max_divergence=0.5
    ):
        assert model.generate(**arguments).ahsd_stats.bypassed > 3
        shut = model.generate(**arguments, logits_processor=[ConfidenceGate(1.0)])
    assert shut.ahsd_stats.bypassed == 0
    assert gate.decisions == []
