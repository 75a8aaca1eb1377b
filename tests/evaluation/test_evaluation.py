"""The harness, its metrics, and calibration."""

import json
from html.parser import HTMLParser

import pytest
from rouge_score.rouge_scorer import RougeScorer

from hf_ahsd.evaluation import evaluate
from hf_ahsd.evaluation.calibration import choose_budget
from hf_ahsd.evaluation.contenders import Contender, build_variant, choose_contenders
from hf_ahsd.evaluation.metrics import TaskScorer
from hf_ahsd.evaluation.report import render_report
from hf_ahsd.evaluation.results.notes import build_notes
from hf_ahsd.evaluation.suites import read_suite
from hf_ahsd.evaluation.summary import summarize
from hf_ahsd.executor.profile import Profile
from hf_ahsd.executor.recount import recount
from hf_ahsd.io.data.reader import Source
from tests import tiny
from tests.commands import read_rows, run, run_in_two_processes, write_rows

HOSTILE = "<script>alert(1)</script><img src=x>"
ROWS = [
    {"prompt": f"{HOSTILE} {n}", "answer": "a b", "category": ["<i>", "b"][n % 2]}
    for n in range(12)
]
METRIC = """
import datasets
import evaluate

class Length(evaluate.Metric):
    def _info(self):
        text = datasets.Value("string")
        features = datasets.Features({"predictions": text, "references": text})
        return evaluate.MetricInfo(description="", citation="", features=features)

    def _compute(self, predictions, references):
        return {"ratio": len(predictions[0]) / len(references[0])}
"""


@pytest.fixture(scope="module")
def finished(saved_pair, tmp_path_factory):
    """The options of a finished run, and its results."""
    folder = tmp_path_factory.mktemp("eval")
    options = {
        "model": saved_pair[1],
        "draft": saved_pair[3],
        "data": write_rows(folder / "in.jsonl", [*ROWS, {"prompt": ""}]),
        "reference_column": "answer",
        "max_divergence": [0, 0.2],
        "compare": ["assisted", "lookup", "ensemble", "draft", "relax-only"],
        "max_new_tokens": 24,
        "batch_size": 3,
        "parses": "json",
        "output": folder / "out",
    }
    return options, evaluate(**options)


def test_exact_modes_lose_nothing_and_the_draft_alone_loses_clearly(finished):
    options, results = finished
    assert json.loads((options["output"] / "results.json").read_text()) == results
    assert (results["version"], results["examples"], results["failed"]) == (1, 12, 1)
    assert set(results["by_category"]) == {"<i>", "b"}
    figures = results["overall"]
    for name in ("ahsd 0", "assisted", "lookup"):
        assert figures[name]["identical"]["value"] == 1
        assert figures[name]["perplexity"]["verdict"] == "same"
    for key in ("perplexity", "regret", "divergence"):
        assert figures["draft"][key]["verdict"] == "worse"
    lossy = figures["ahsd 0.2"]
    assert 0 < lossy["divergence"]["value"] == pytest.approx(lossy["budget_spent"])
    assert lossy["tokens_per_target_pass"] > figures["plain"]["tokens_per_target_pass"] == 1
    assert set(lossy["tasks"]) == {"parses as json", "rougeL", "rougeLsum", "rouge2", "chrf"}
    assert results["by_category"]["b"]["draft"]["regret"]["verdict"] == "too few examples to tell"


def test_relax_only_bypasses_nothing(saved_pair, tmp_path):
    model = saved_pair[1]  # as its own draft too, since the gate has to trust it
    options = {"max_divergence": [1], "compare": ["relax-only"], "max_new_tokens": 32}
    figures = evaluate(model=model, draft=model, data=ROWS[:3], output=tmp_path, **options)[
        "overall"
    ]
    assert figures["ahsd 1"]["bypassed"] > figures["ahsd 1 relax-only"]["bypassed"] == 0


def test_ablations_of_spending_run_only_where_there_is_a_budget():
    contenders = choose_contenders([0, 0.1], ["relax-only", "no-lookup"], has_draft=True)
    assert [contender.name for contender in contenders[1:]] == [
        "ahsd 0",
        "ahsd 0 no-lookup",
        "ahsd 0.1",
        "ahsd 0.1 relax-only",
        "ahsd 0.1 no-lookup",
    ]
    with pytest.raises(ValueError, match="'relax-only' needs a max_divergence above 0"):
        choose_contenders([0], ["relax-only"], has_draft=True)


def test_the_report_shows_text_as_text(finished):
    options, results = finished
    entries = read_rows(options["output"] / "examples.jsonl")
    for entry in entries[:-1]:
        entry["outputs"]["plain"]["text"] = HOSTILE
    tags, parser = set(), HTMLParser()
    parser.handle_starttag = lambda tag, _: tags.add(tag)
    tokenizer = tiny.byte_tokenizer()
    tokenizer.decode = lambda ids, **_: HOSTILE * len(ids)
    parser.feed(page := render_report(results, entries, tokenizer))
    assert {"svg", "table", "details"} <= tags
    assert not tags & {"script", "img", "i", "link"}
    assert 'class="relaxed diverged' in page


def test_a_run_resumes_only_with_the_same_settings(finished):
    options, results = finished
    journal = options["output"] / "examples.jsonl"
    entries = read_rows(journal)
    write_rows(journal, entries[1:])
    assert (
        evaluate(**options)["overall"]["ahsd 0"]["regret"] == results["overall"]["ahsd 0"]["regret"]
    )
    assert read_rows(journal)[1:] == entries[1:]
    with pytest.raises(ValueError, match="batch_size was 3, not 1"):
        evaluate(**options | {"batch_size": 1})


def test_intervals_are_paired(finished):
    entries = read_rows(finished[0]["output"] / "examples.jsonl")[:-1]
    for number, entry in enumerate(entries):  # a wide spread between examples, and a steady gap
        for name, output in entry["outputs"].items():
            output["scores"] = {"chrf": 10 + 7 * number - (name == "draft") * (1 + number % 2)}
    figure = summarize(entries, [Contender("draft")])["overall"]["draft"]["tasks"]["chrf"]
    assert -2 < figure["interval"][0] < -1.5 < figure["interval"][1] < -1
    assert (figure["verdict"], figure["loss"]) == ("worse", pytest.approx(1.5 / 48.5))


def test_a_batch_counts_as_one_timing(finished):
    options, results = finished
    assert results["overall"]["draft"]["tokens_per_second"]["verdict"] == "too few examples to tell"
    assert "Fewer than 10 batches were timed" in build_notes(results)[2]

    entries = read_rows(options["output"] / "examples.jsonl")[:-1]
    for number, entry in enumerate(entries):
        entry["batch"] = number // 3
        entry["outputs"]["plain"]["first_token_seconds"] = 1
        entry["outputs"]["draft"]["first_token_seconds"] = entry["batch"]
    whole, thinned = (
        summarize(each, [Contender("draft")])["overall"]["draft"]["first_token_seconds"]["interval"]
        for each in (entries, entries[::3])
    )
    assert whole == pytest.approx(thinned)
    assert whole[0] < 0 < whole[1]


@pytest.fixture
def command(saved_pair, tmp_path):
    data = write_rows(tmp_path / "in.jsonl", ROWS[:6])
    return [*saved_pair, "--data", data, "--max-new-tokens=20", "--output", tmp_path / "out"]


@pytest.mark.parametrize(("budget", "status"), [(0, 0), (1, 1)])
def test_the_quality_limit_sets_the_exit_status(command, capsys, budget, status):
    assert run("eval", *command, f"--max-divergence={budget}", "--max-quality-loss=0.01") == status
    assert "too small to tell" in capsys.readouterr().out


@pytest.mark.slow
def test_two_processes_share_an_evaluation(command, tmp_path):
    run_in_two_processes("eval", *command)
    assert [row["process"] for row in read_rows(tmp_path / "out/examples.jsonl")] == [0, 1] * 3
    assert json.loads((tmp_path / "out/results.json").read_text())["examples"] == 6


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--prompt-column=query", "no column 'query'"),
        ("--reference-column=gold", "no column 'gold'"),
        ("--data={}/missing.csv", "missing.csv does not exist"),
        ("--metric={}/nonsense.py", "Unknown metric"),
        ("--metric=rouge", "needs references"),
        ("--compare=medusa", "Cannot compare with 'medusa'"),
        ("--suite=mmlu", "Unknown suite"),
        ("--parses=xml", "Unknown format"),
    ],
)
def test_bad_options_are_named_before_a_model_loads(command, tmp_path, capsys, option, message):
    assert run("eval", *command, "--model=/no/such/model", option.format(tmp_path)) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("text", "reference", "right"),
    [
        ("So 3 * 400 = $1,200.00.", "3*400=1200\n#### 1,200", True),
        ("It is 18, not 19.", "#### 18", False),
        ("It fell to -4", "-4", True),
        ("Days 3-4", "4", True),
        ("No idea", "#### 0", False),
        ("It is in paris.", "Paris", True),
        ("By comparison", "Paris", False),
        ("Not positive. It is negative.", "positive", False),
        ("Not positive. It is negative.", "negative", True),
        ("It isn't very positive", "positive", False),
        ("No, it is positive", "positive", True),
        (r"So \boxed{9{,}500}, in 2 steps", "9500", True),
        (r"\boxed{9{,}500}", "500", False),
        ("It is \u22123", "-3", True),
        ("It is \u22123", "3", False),
        ("About .5", "0.5", True),
        ("It is 1/2.", "2", False),
        ("It is 1/2.", "0.5", True),
        (r"$\frac{7}{2}$", "3 1/2", True),
        ("1.5e3", r"Thus $\boxed{1500}$.", True),
        ("It is 1/0", "1", False),
        ("答案是-3。", "-3", True),
        ("B. It is a mammal.", "A", False),
        ("B. It is a mammal.", "B", True),
        ("A whale breathes air, so (c).", "C", True),
        ("A is tempting, but the answer is D.", "(D)", True),
        ("I think A", "a", True),
        ("A. fish\nB. mammal", "A", False),
        ("答案是北京。", "北京", True),
        ("答案是B。", "B", True),
        ("答案是南京。", "北京", False),
    ],
)
def test_answer_accuracy(text, reference, right):
    assert TaskScorer(["accuracy"], [])(text, [reference]) == {"accuracy": right}


@pytest.mark.parametrize("text", ["Кошка спит дома", "γάτα κοιμάται", "猫在睡觉。", "बिल्ली सो रही"])
def test_rouge_reads_every_script(text):
    scorer = TaskScorer(["rouge"], [])
    assert set(scorer(text, [text]).values()) == {1}
    assert 0 < scorer(text[: len(text) // 2 + 1], [text])["rougeL"] < 1


def test_rouge_on_ascii_is_the_usual_one():
    text, reference = "The dogs' run_time was 3.5 hours!", "Dog running: time is 3 5 hour"
    usual = RougeScorer(["rougeL", "rouge2"], use_stemmer=True).score(reference, text)
    ours = TaskScorer(["rouge"], [])(text, [reference])
    assert all(ours[key] == score.fmeasure > 0 for key, score in usual.items())


def test_a_budget_that_no_draft_pass_spent_is_not_passed(saved_pair, tmp_path):
    results = evaluate(
        model=saved_pair[1],
        draft=saved_pair[3],
        data=["a", "b"],
        output=tmp_path,
        max_new_tokens=1,
        max_divergence=[0, 1],
        max_quality_loss=0.01,
    )
    [failure] = results["check"]["failures"]
    assert "The budget of ahsd 1 was not tried" in failure
    assert "max_divergence=1" not in results["recommendation"]
    assert "was not tried, because" in (tmp_path / "report.html").read_text()


def test_shipped_and_own_metrics(tmp_path):
    (tmp_path / "length.py").write_text(METRIC)
    scorer = TaskScorer(["rouge", "chrf", str(tmp_path / "length.py")], ["json", "python"])
    scores = scorer("the cats sat", ["dogs", "the cat sat down"])
    assert (scores["rougeL"], scores["rouge2"], scores["length.ratio"]) == pytest.approx(
        (6 / 7, 0.8, 3)
    )
    assert 0 < scores["chrf"] < scorer("dogs", ["dogs"])["chrf"] == 100
    assert scorer("Here:\n```python\nx = 1\n```", []) == {
        "parses as json": 0,
        "parses as python": 1,
    }


def test_the_recount_matches_one_pass_over_the_whole_text(model):
    prompt, long, short = tiny.unpadded(tiny.batch([5, 300, 2]))
    for output, found in zip((long, short), recount(model, prompt, [long, short]), strict=True):
        assert found.regrets == pytest.approx(tiny.recount(model, prompt, output), abs=1e-3)


def test_suites_take_their_own_columns_or_a_spec_bench_file(tmp_path):
    own = write_rows(tmp_path / "own.jsonl", [{"translation": {"de": "Hund", "en": "dog"}}])
    question = {
        "category": "translation",
        "turns": ["Translate German to English: Hund"],
        "reference": ["dog"],
    }
    bench = write_rows(
        tmp_path / "bench.jsonl", [{"category": "coding", "turns": ["a", "b"]}, question]
    )
    for path in (own, bench):
        [example] = read_suite("translation", Source(str(path)))
        assert (example.prompt, example.references) == (question["turns"][0], ["dog"])
    assert [each.category for each in read_suite("spec-bench", Source(str(bench)))] == [
        "chat",
        "translation",
    ]


def test_a_budget_that_fails_on_held_out_prompts_is_not_chosen():
    def figures(loss, speedup=1.0, margin=0.0):
        perplexity = {
            "loss": loss,
            "worst_loss": loss + margin,
            "deviation": 0.1,
            "unseen_change": 0,
        }
        gain = {"verdict": "better", "saved_passes": 0.1}
        counts = {"budget": 1, "examples": 20, "perplexity": perplexity, "tasks": {}}
        return {"speedup": speedup, "quality_loss": loss, "against_exact": gain, **counts}

    rows = {0: (0.0, 2.0), 0.02: (0.004, 2.2), 0.05: (0.009, 2.4), 0.1: (0.05, 3.0)}
    tuned = {budget: figures(*row) for budget, row in rows.items()}
    assert choose_budget(tuned, tuned.get, 0.01).budget == 0.05
    assert choose_budget(tuned, lambda budget: figures(budget / 4), 0.01).budget == 0.02
    assert choose_budget(tuned, lambda _: figures(1), 0.01).budget == 0
    unproven = choose_budget(tuned, lambda _: figures(0, margin=0.3), 0.01)
    assert unproven.budget == 0 and "would take about 390" in unproven.passed_over[0]
    tuned[0.05]["against_exact"]["verdict"] = "too few examples to tell"
    tuned[0.02]["against_exact"]["saved_passes"] = 0.01
    assert choose_budget(tuned, tuned.get, 0.01).budget == 0


def test_calibrate_saves_a_profile_that_generate_accepts(command, saved_pair, tmp_path, capsys):
    assert run("calibrate", *command, "--max-divergence=0.1", "--max-quality-loss=0") == 0
    profile = Profile.load(tmp_path / "out")
    assert 0.2 < profile.acceptance < 1
    assert profile.max_divergence == 0  # three timings cannot show a gain
    assert ("not worth using" in capsys.readouterr().out) == (
        profile.about["confirmation"]["speedup"] < 1.05
    )
    assert (
        run("generate", *saved_pair, "--profile", tmp_path / "out", "--max-new-tokens=5", "Hi") == 0
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 2}, "upgrade"),
        ({"format": "x"}, "not written by"),
        ({"costs": {}}, "lacks the entry"),
    ],
)
def test_a_damaged_profile_is_refused(tmp_path, change, message):
    curve = {"tokens": [1, 8], "milliseconds": [1, 2], "per_cached_token": 0}
    content = {
        "format": "hf-ahsd-profile",
        "version": 1,
        "costs": {"target": curve, "draft": curve},
    }
    content |= {"max_divergence": 0.05, "acceptance": 0.7, "about": {}}
    assert Profile.load(write_rows(tmp_path / "good.json", [content])).max_divergence == 0.05
    with pytest.raises(ValueError, match=message):
        Profile.load(write_rows(tmp_path / "bad.json", [content | change]))


@pytest.mark.slow
def test_gains_that_plain_decoding_can_have_get_their_own_lines(finished, tmp_path):
    options = finished[0] | {"max_divergence": 0, "limit": 2, "output": tmp_path / "a"}
    options |= {"compare": ["assisted", "packed", "widened"]}
    figures = evaluate(**options, dtype="bfloat16")["overall"]
    assert list(figures)[3:] == [
        "plain packed",
        "ahsd 0 packed",
        "plain widened",
        "assisted widened",
    ]
    assert figures["plain packed"]["tokens_per_target_pass"] == 1
    assert figures["plain widened"]["tokens_per_target_pass"] == 1
    assert figures["assisted widened"]["tokens_per_target_pass"] > 1
    with pytest.raises(ValueError, match="bf16"):
        build_variant(tiny.build().double(), "widened")
