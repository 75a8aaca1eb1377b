"""What users stored under earlier releases, and the examples of the latest release's manual."""

import json
import pickle
import shutil
import zipfile
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import hf_ahsd
from hf_ahsd.quantize.layers import quantized_layers
from hf_ahsd.quantize.packed_layers import packed_layers
from tests import tiny
from tests.commands import read_rows, run, write_rows
from tests.kernels.test_kernels import error
from tests.quantize.test_checkpoint import logits

RELEASED = Path(__file__).parent / "released"
OPTIONS = ["--model=model", "--draft=draft", "--data=prompts.jsonl", "--max-new-tokens=8"]


@pytest.fixture(autouse=True)
def _in_a_copy(saved_pair, tmp_path, monkeypatch):
    shutil.copytree(RELEASED, tmp_path, dirs_exist_ok=True)
    shutil.copytree(Path(saved_pair[1]).parent, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)


def test_the_manuals_examples_run():
    code = Path("examples.txt").read_text()
    for size, folder in (("1.7B", "model"), ("135M", "draft")):
        code = code.replace(f"HuggingFaceTB/SmolLM2-{size}-Instruct", folder)
    names = {}
    exec(code, names)
    assert len(names["answers"]) == len(names["results"]) == 3
    assert len(names["gate"].decisions) > 0
    assert [message["role"] for message in names["chat"]] == ["user", "assistant"] * 2


def test_bulk_output_resumes():
    rows = read_rows(Path("bulk.jsonl"))
    write_rows(Path("bulk.jsonl"), rows[:2])
    assert run("generate", *OPTIONS, "--max-divergence=0", "--output=bulk.jsonl") == 0
    resumed = read_rows(Path("bulk.jsonl"))
    assert all(old.items() <= new.items() for old, new in zip(rows[:2], resumed, strict=False))
    assert [row["tokens"] for row in resumed] == [row["tokens"] for row in rows]
    assert set(rows[3]["stats"]) <= set(resumed[3]["stats"])
    assert hf_ahsd.AHSDStats(**rows[0]["stats"]).new_tokens == 8


def test_a_run_that_was_lossy_by_default_keeps_its_budget_and_its_parts(capsys):
    rows = read_rows(output := Path("lossy.jsonl"))
    write_rows(output, rows[:1])
    part = write_rows(Path("lossy.jsonl.part-1"), [rows[1] | {"process": 1}])
    assert run("generate", *OPTIONS, "--output", output) == 0
    assert "begun with --max-divergence 0.02" in capsys.readouterr().err
    assert [row["process"] for row in read_rows(output)] == [0, 1, 0, 0]
    assert not part.exists()
    assert run("generate", *OPTIONS, "--output", output, "--max-divergence=0") == 2


def test_a_sampled_run_keeps_the_top_k_that_it_had():
    rows = read_rows(output := Path("sampled.jsonl"))
    write_rows(output, rows[:1])
    for _ in range(2):
        assert run("generate", *OPTIONS, "--temperature=2", "--output", output) == 0
        assert json.loads(Path("sampled.jsonl.run.json").read_text())["settings"]["top_k"] == 50
    assert len(read_rows(output)) == len(rows)


def test_an_evaluation_resumes_and_its_results_fill_a_card():
    assert run("export", "hub", "--results=evaluation/results.json") == 0
    assert "| ahsd 0.02 |" in Path("hub/README.md").read_text()
    entries = read_rows(journal := Path("evaluation/examples.jsonl"))
    write_rows(journal, entries[:3])
    assert run("eval", *OPTIONS, "--reference-column=answer", "--output=evaluation") == 0
    for old, new in zip(entries[:3], read_rows(journal), strict=False):
        for name, output in old.pop("outputs").items():  # the stored texts are scored anew
            assert output.pop("scores").items() <= new["outputs"][name]["scores"].items()
            assert output.items() <= new["outputs"][name].items()
        assert old.items() <= new.items()
    assert json.loads(Path("evaluation/results.json").read_text())["examples"] == 4


def test_a_run_of_format_2_takes_new_rows(capsys):
    shutil.unpack_archive("format-2.zip")
    old = read_rows(Path("ended.jsonl"))
    prompts = read_rows(Path("prompts.jsonl"))
    write_rows(Path("prompts.jsonl"), [{"prompt": "New"}, *prompts])
    command = ["generate", *OPTIONS, "--stop=e", "--stop=#", "--output=ended.jsonl"]
    assert run(*command) == 0
    assert f"{len(old)} answers are there already" in capsys.readouterr().err
    assert [row["stats"] for row in read_rows(Path("ended.jsonl"))[1:]] == [r["stats"] for r in old]

    assert run("eval", *OPTIONS, "--max-divergence=0,0.02", "--limit=2", "--output=evaluated") == 0
    first, second = (row["outputs"] for row in read_rows(Path("evaluated/examples.jsonl")))
    assert not any("timed_apart" in each for each in [*first.values(), *second.values()])
    assert len(read_rows(Path("evaluated/examples.jsonl.hf-ahsd-unused"))) == 3


def test_a_profile_loads(model, draft):
    inputs = {**tiny.batch([5]), "max_new_tokens": 9}
    ours = hf_ahsd.generate(model, **inputs, assistant_model=draft, profile="profile.json")
    assert torch.equal(ours, model.generate(**inputs))  # its budget is 0


@pytest.mark.parametrize("name", ["int8-llama", "int8-gpt2", "packed-llama", "packed-gpt2"])
@torch.no_grad()
def test_a_pickled_model_loads_and_runs(name):
    with zipfile.ZipFile("pickles.zip") as samples:
        model, logits = pickle.loads(samples.read(f"{name}.pickle"))
    assert len(quantized_layers(model) if "int8" in name else packed_layers(model)) >= 9
    assert (model(**tiny.batch([9])).logits - logits).norm() < 0.12 * logits.norm()
    stats = tiny.ahsd(model, None, tiny.batch([9]), max_new_tokens=9).ahsd_stats
    assert (stats.new_tokens, stats.core_forward) == (9, "llama" in name)


def test_an_exported_folder_runs_and_can_be_updated(model, draft):
    shutil.unpack_archive("exported.zip")
    arguments = {**tiny.batch([5, 3]), "max_new_tokens": 12}
    ours = model.generate(
        **arguments,
        assistant_model=draft,
        ahsd_config={"max_divergence": 0},
        custom_generate="exported",
        trust_remote_code=True,
    )
    assert torch.equal(ours, model.generate(**arguments))
    assert run("export", "exported") == run("export", "fresh") == 0
    updated, fresh = (
        {file.name: file.read_bytes() for file in Path(name).glob("custom_generate/*.py")}
        for name in ("exported", "fresh")
    )
    assert updated == fresh


@pytest.mark.parametrize("name", ["llama", "tied", "mixtral"])
@pytest.mark.parametrize("precision", ["int8", "int4"])
def test_a_quantized_folder_loads_and_is_written_alike(precision, name):
    shutil.unpack_archive(f"{precision}.zip")
    model = AutoModelForCausalLM.from_pretrained(name)
    expected = load_file(f"{precision}-logits.safetensors")[name]
    assert error(logits(model), expected) < 0.03  # the floats around the products round by CPU
    model.save_pretrained("again")
    saved, again = (load_file(f"{folder}/model.safetensors") for folder in (name, "again"))
    torch.testing.assert_close(again, saved, rtol=0, atol=0)


@pytest.mark.parametrize("name", ["llama", "tied", "mixtral"])
def test_a_pickle_of_the_present_int8_format_loads_and_can_be_saved(name):
    with zipfile.ZipFile("int8-pickles.zip") as samples:
        model, expected = pickle.loads(samples.read(f"{name}.pickle"))
    assert error(logits(model), expected) < 0.03
    model.save_pretrained("folder")
    saved = AutoModelForCausalLM.from_pretrained("folder")
    assert torch.equal(logits(saved), logits(model))


@pytest.mark.parametrize(
    "name",
    [
        *(f"int8-{name}" for name in ("llama", "tied", "mixtral", "gpt2")),
        *(f"int4-{name}" for name in ("llama", "tied", "mixtral")),
        *("packed-llama", "packed-gpt2", "enabled-llama", "enabled-int8"),
    ],
)
def test_a_pickle_of_0_3_0_loads_generates_and_can_be_saved(name):
    with zipfile.ZipFile("0.3.0.zip") as samples:
        model, expected = pickle.loads(samples.read(f"{name}.pickle"))
    assert error(logits(model), expected) < 0.03
    assert model.generate(**tiny.batch([4]), max_new_tokens=3).shape == (1, 7)
    with hf_ahsd.enable(model) as handle:
        model.generate(**tiny.batch([4]), max_new_tokens=3)
    assert handle.last_stats.core_forward == ("gpt2" not in name)
    model.save_pretrained("folder")
    assert error(logits(AutoModelForCausalLM.from_pretrained("folder")), expected) < 0.03


def test_a_run_an_evaluation_and_an_exported_folder_of_0_3_0_open(model, draft):
    shutil.rmtree("evaluation")
    shutil.unpack_archive("0.3.0.zip")
    options = [*OPTIONS[:2], "--data=people.jsonl", "--max-new-tokens=8"]
    stored = read_rows(Path("run.jsonl")) + read_rows(Path("run.jsonl.hf-ahsd-unused"))
    kept = ["--keep-columns=id,email", "--stop=e", "--stop=#"]
    assert run("generate", *options, *kept, "--output=run.jsonl") == 0
    assert read_rows(Path("run.jsonl")) == stored

    entries = read_rows(journal := Path("evaluation/examples.jsonl"))
    assert run("export", "hub", "--results=evaluation/results.json") == 0
    assert run("eval", *options, "--reference-column=answer", "--output=evaluation") == 0
    assert read_rows(journal) == entries

    arguments = {**tiny.batch([5, 3]), "max_new_tokens": 12}
    folder = {"custom_generate": "exported", "trust_remote_code": True}
    ours = model.generate(**arguments, assistant_model=draft, **folder)
    assert torch.equal(ours, model.generate(**arguments))
