"""What people do from the command line and a notebook, and files that get in the way."""

import json
import re
import shutil
import subprocess
import sys
import time

import datasets
import peft
import pytest
import torch

import hf_ahsd
from hf_ahsd.evaluation import evaluate, metrics
from hf_ahsd.evaluation.metrics import TaskScorer
from hf_ahsd.executor.profile import Profile
from hf_ahsd.io.loading.pair import Pair
from hf_ahsd.io.loading.setup import Setup
from tests import families, tiny
from tests.commands import read_rows, run, write_rows

TOKENIZER = tiny.byte_tokenizer()
STOPS = "aeiou0123456789"


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = [f"{n:03},Title {n},Body {{{n}}},{'ab'[n % 2]}" for n in range(30)]
    (tmp_path / "in.csv").write_text("\n".join(["id,title,text,label", *rows]))
    return tmp_path


def save(model, path):
    model.save_pretrained(path)
    TOKENIZER.save_pretrained(path)
    return path


@pytest.mark.slow
def test_a_csv_is_labelled_through_a_kill_and_then_scored(saved_pair, folder, capsys):
    shared = [*saved_pair, "--data=in.csv", "--system=Label it.", "--template={title}: {text}"]
    shared += [
        *(f"--stop={each}" for each in STOPS),
        "--temperature=0",
        "--max-new-tokens=40",
        "--max-divergence=0",
    ]
    command = [
        "generate",
        *shared,
        "--keep-columns=id,text",
        "--batch-size=1",
        "--output=out.jsonl",
    ]
    output = folder / "out.jsonl"
    process = subprocess.Popen([sys.executable, "-m", "hf_ahsd", *command])
    while process.poll() is None and not (output.exists() and output.read_text().count("\n") >= 2):
        time.sleep(0.005)
    process.kill()
    process.wait()
    assert 2 <= output.read_text().count("\n") < 30
    assert run(*command) == 0
    assert "from 'title' and 'text'. The first:\n  Title 0: Body {0}" in capsys.readouterr().err

    rows, model = read_rows(output), Pair.load(Setup(model=saved_pair[1])).model
    assert [(row["id"], row["input_text"]) for row in rows] == [
        (f"{n:03}", f"Body {{{n}}}") for n in range(30)
    ]
    assert any(len(row["tokens"]) < 40 for row in rows)
    for row in rows[:10]:
        prompt = TOKENIZER.encode(f"system: Label it.\nuser: {row['prompt']}\nbot:")
        plain = TOKENIZER.decode(
            model.generate(**tiny.pad([prompt]), max_new_tokens=40)[0, -40:],
            skip_special_tokens=True,
        )
        assert row["text"] == re.split("|".join(STOPS), plain)[0]

    scoring = [
        "--reference-column=label",
        "--metric=label,exact_match",
        "--limit=10",
        "--batch-size=5",
    ]
    assert run("eval", *shared, *scoring, "--output=scores") == 0
    entries = read_rows(folder / "scores/examples.jsonl")
    for name in ("plain", "ahsd 0"):
        assert [each["outputs"][name]["text"] for each in entries] == [
            row["text"] for row in rows[:10]
        ]
        assert entries[0]["outputs"][name]["scores"].keys() == {"label", "exact_match"}
    printed = capsys.readouterr().out
    assert printed.startswith("What does exact mode gain")
    assert "\nUse max_divergence=0" in printed or "\nKeep plain decoding" in printed
    assert "loss in label" in (folder / "scores/plot.svg").read_text()


def test_several_samples_of_each_prompt_resume_to_the_same_rows(saved_pair, folder):
    command = ["generate", *saved_pair, "--data=in.csv", "--limit=2", "-n", 3, "--output=o.jsonl"]
    command += ["--temperature=2", "--top-k=20", "--max-new-tokens=8", "--max-divergence=0"]
    assert run(*command) == 0
    rows = read_rows(folder / "o.jsonl")
    assert [(row["index"], row["sample"]) for row in rows] == [divmod(n, 3) for n in range(6)]
    assert len({row["text"] for row in rows}) == 6
    write_rows(folder / "o.jsonl", rows[1:4])
    assert run(*command) == 0
    assert [row["tokens"] for row in read_rows(folder / "o.jsonl")] == [
        row["tokens"] for row in rows
    ]


def test_chat_options_reach_the_template_or_are_refused(saved_pair):
    tokenizer = tiny.byte_tokenizer()
    tokenizer.chat_template += "{{ tools | tojson if tools }}{{ mood }}"
    options = {
        "model": saved_pair[1],
        "tools": '[{"name": "f"}]',
        "chat_template_kwargs": '{"mood": "!"}',
    }
    pair = Pair.load(Setup(**options, tokenizer=tokenizer))
    assert tokenizer.decode(pair.encode("hi")) == 'user: hi\nbot:[{"name": "f"}]!'
    causes = {"chat_template_kwargs": "ignores --tools", "tools": "no variable 'mood'"}
    for left_out, cause in causes.items():
        with pytest.raises(ValueError, match=cause):
            Pair.load(Setup(**options | {left_out: None}))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["t5", "llava", "mamba2"])
def test_every_command_loads_other_classes(name, folder):
    size = {"vocab_size": len(TOKENIZER)}
    model = families.build(
        name, **({"text_config": families.DECODER | size} if name == "llava" else size)
    )
    pair = [
        "--model",
        save(model, folder / "model"),
        "--draft",
        save(tiny.noised(model), folder / "draft"),
    ]
    common = [*pair, "--max-new-tokens=8", "--max-divergence=0"]
    data = [*common, "--data=in.csv", "--limit=4", "--batch-size=2"]
    assert run("generate", *common, "Hello") == run("generate", *data, "--output=o.jsonl") == 0
    assert run("eval", *data, "--output=e", "--max-quality-loss=0.001") == 0
    entries = read_rows(folder / "e/examples.jsonl")
    assert [e["outputs"]["plain"]["tokens"] for e in entries] == [
        r["tokens"] for r in read_rows(folder / "o.jsonl")
    ]
    assert max(entries[0]["outputs"]["plain"]["regrets"]) < 1e-3
    assert run("calibrate", *data, "--output=profile.json") == 0


def test_an_adapter_by_name_or_loaded_with_data_in_memory(saved_pair, folder):
    base = Pair.load(Setup(model=saved_pair[1])).model
    tuned = peft.get_peft_model(
        base, peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False)
    )
    tuned.save_pretrained(folder / "lora")
    rows = [{"prompt": f"Question {n}", "answer": "a"} for n in range(3)]
    before = base.generation_config

    def has_it(prediction, reference):
        return reference in prediction

    options = {"max_new_tokens": 9, "max_divergence": 0, "reference_column": "answer"}
    options["metric"] = [has_it, len, metrics._load("chrf", ())]
    loaded = {
        "model": tuned.train(),
        "tokenizer": TOKENIZER,
        "data": datasets.Dataset.from_list(rows),
    }
    with hf_ahsd.enable(tuned, max_divergence=1) as handle:
        results = evaluate(**loaded, **options, draft=saved_pair[3], output="a")
    assert results["overall"]["ahsd 0"]["tasks"].keys() == {"has_it", "len", "chrf"}
    assert (base.generation_config is before, tuned.training, handle.last_stats) == (
        True,
        True,
        None,
    )

    evaluate(model=saved_pair[1], adapter="lora", data=rows, **options, output="b")
    evaluate(model=saved_pair[1], data=rows, **options, output="c")
    a, b, c = (
        [e["outputs"]["ahsd 0"]["tokens"] for e in read_rows(folder / n / "examples.jsonl")]
        for n in "abc"
    )
    assert a == b != c
    with torch.no_grad():
        next(each for each in tuned.parameters() if each.requires_grad).add_(1)
    with pytest.raises(ValueError, match="the model has changed"):
        evaluate(**loaded, **options, draft=saved_pair[3], output="a")


def test_sampling_is_evaluated_against_plain_sampling(saved_pair, folder, capsys):
    options = [
        "--data=in.csv",
        "--limit=3",
        "--max-new-tokens=12",
        "--temperature=1.5",
        "--output=e",
    ]
    assert run("eval", *saved_pair, *options) == 0
    printed = capsys.readouterr().out
    assert "regret" not in printed
    assert "cut off at 12 new tokens: 3 of each contender" in printed
    assert sum(read_rows(folder / "e/examples.jsonl")[0]["outputs"]["plain"]["regrets"]) > 0


@pytest.mark.filterwarnings("ignore:AHSD cannot")
def test_a_run_in_which_ahsd_never_ran_is_no_pass(folder, capsys):
    model = save(
        tiny.build("openai-gpt", attention="eager", vocab_size=len(TOKENIZER)), folder / "m"
    )
    options = ["--data=in.csv", "--limit=2", "--max-new-tokens=4", "--output=e"]
    assert run("eval", "--model", model, *options, "--max-quality-loss=0.5") == 1
    printed = capsys.readouterr().out
    assert "Nothing: AHSD did not run" in printed and "\nAHSD never ran" in printed
    assert "FAIL" in printed
    assert "ahsd 0 (AHSD did not run)" in printed


def test_calibrate_ranks_several_drafts(saved_pair, folder, capsys):
    useless = save(tiny.build(seed=7, vocab_size=len(TOKENIZER)), folder / "useless")
    drafts = ["--draft", useless, saved_pair[3], "--draft", "none,self"]
    options = [
        "--data=in.csv",
        "--limit=4",
        "--max-new-tokens=30",
        "--max-divergence=0",
        "--output=p.json",
    ]
    assert run("calibrate", *saved_pair[:2], *drafts, *options) == 0
    about = Profile.load("p.json").about
    per_pass = {name: tokens for name, _, tokens in about["ranking"]}
    assert (
        per_pass["self"] > per_pass[saved_pair[3]] > max(per_pass[str(useless)], per_pass["none"])
    )
    assert (about["draft"] or "none") == about["ranking"][0][0]
    assert "Predicted for exact mode" in capsys.readouterr().out


def test_the_label_and_exact_match_metrics():
    scorer = TaskScorer(["label", "exact_match"], [], ["spam", "not spam", "ham"])
    cases = {
        '"Spam."': (1, 1),
        "It is spam": (1, 0),
        "not spam": (0, 0),
        "spam or ham": (0, 0),
        "?": (0, 0),
    }
    assert {text: tuple(scorer(text, ["spam"]).values()) for text in cases} == cases


def test_an_oversized_prompt_fails_before_it_is_tokenized(saved_pair, folder):
    write_rows(folder / "in.jsonl", [{"prompt": each} for each in ("a", "word " * 10**6, "b")])
    assert (
        run("generate", *saved_pair, "--data=in.jsonl", "--output=o.jsonl", "--max-new-tokens=2")
        == 1
    )
    first, huge, last = read_rows(folder / "o.jsonl")
    assert first["error"] is last["error"] is None
    assert "5,000,000 characters" in huge["error"]
    assert len(huge["prompt"]) < 200_000


def test_damaged_files_give_one_line(saved_pair, folder, capsys):
    (folder / "deep.json").write_text("[" * 2000 + "]" * 2000)
    weights = shutil.copytree(saved_pair[1], folder / "cut") / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    bulk = [
        "generate",
        *saved_pair,
        "--data=in.csv",
        "--limit=1",
        "--max-new-tokens=2",
        "--output=o.jsonl",
    ]
    run(*bulk)
    write_rows(folder / "o.jsonl", [{"index": 0, "tokens": []}])
    for command, cause in (
        (["generate", *saved_pair, "--profile=deep.json", "hi"], "deep.json"),
        (["export", "hub", "--results=deep.json"], "deep.json"),
        (["generate", "--model=cut", "hi"], "damaged or cut off"),
        (bulk, "Line 1 of o.jsonl is damaged"),
    ):
        capsys.readouterr()
        assert run(*command) == 2
        assert cause in capsys.readouterr().err.splitlines()[-1]


def test_a_link_is_followed_and_foreign_files_are_left_alone(saved_pair, folder):
    bulk = ["generate", *saved_pair, "--data=in.csv", "--limit=2", "--max-new-tokens=2"]
    (folder / "link.jsonl").symlink_to("real.jsonl")
    foreign = [
        folder / name for name in ("real.jsonl.lock", "link.jsonl.lock", "other.jsonl.run.json")
    ]
    for path in foreign:
        path.write_text(json.dumps({"mine": True}))
    assert (run(*bulk, "--output=link.jsonl"), run(*bulk, "--output=other.jsonl")) == (0, 2)
    assert (folder / "link.jsonl").is_symlink()
    assert len(read_rows(folder / "real.jsonl")) == 2
    assert all(json.loads(path.read_text()) == {"mine": True} for path in foreign)
