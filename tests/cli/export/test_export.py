"""`hf-ahsd export`."""

import json
import os
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import peft
import pytest
import torch
from huggingface_hub import ModelCard
from transformers.dynamic_module_utils import check_imports

import hf_ahsd
from hf_ahsd.evaluation import evaluate
from hf_ahsd.quantize.layers import quantized_layers
from tests import tiny
from tests.commands import run, write_rows

HOSTILE = "<img src=x>|[a](b)\n# {{ 7 * 7 }}"
# Refuses the package, and the libraries that only it depends on.
WITHOUT_THE_PACKAGE = """
import sys
sys.modules.update(hf_ahsd=None, accelerate=None, datasets=None, evaluate=None)
"""


@pytest.fixture(scope="module")
def results(saved_pair, tmp_path_factory):
    folder = tmp_path_factory.mktemp("results")
    rows = [{"prompt": f"Count to {n}", "category": [HOSTILE, "b"][n % 2]} for n in range(4)]
    data = write_rows(folder / "mine.jsonl", rows)
    evaluate(model=saved_pair[1], draft=saved_pair[3], data=data, max_new_tokens=8, output=folder)
    return folder / "results.json"


@pytest.fixture
def exported(tmp_path):
    assert run("export", tmp_path / "hub") == 0
    return tmp_path / "hub"


@pytest.mark.slow
def test_the_cards_example_gives_the_packages_tokens_without_the_package(
    exported, saved_pair, tmp_path, monkeypatch
):
    [code] = re.findall(r"```python\n(.*?)```", (exported / "README.md").read_text(), re.DOTALL)
    for size, folder in (("1.7B", saved_pair[1]), ("135M", saved_pair[3])):
        code = code.replace(f"'HuggingFaceTB/SmolLM2-{size}-Instruct'", repr(folder))
    code = code.replace("max_new_tokens=64", "max_new_tokens=64, max_divergence=0.3")
    printed = subprocess.run(
        [sys.executable, "-c", f"{WITHOUT_THE_PACKAGE}{code}print();print(output.tolist())"],
        cwd=tmp_path,
        env=os.environ | {"HF_MODULES_CACHE": str(tmp_path / "modules")},
        stdout=subprocess.PIPE,
        check=True,
    ).stdout
    monkeypatch.setenv("HF_AHSD_ISA", "torch")
    packaged, exact = {}, {}
    code = code.replace("'hub'", repr(hf_ahsd.STRATEGY))
    exec(code, packaged)
    exec(code.replace("max_divergence=0.3", "max_divergence=0"), exact)
    found = json.loads(printed.splitlines()[-1])
    assert found == packaged["output"].tolist() != exact["output"].tolist()


@pytest.mark.parametrize("config", [{"trace": True}, hf_ahsd.AHSDConfig(trace=True)])
def test_the_folder_takes_settings_and_samples_like_the_package(exported, model, draft, config):
    def sample(folder):
        torch.manual_seed(1)
        return model.generate(
            **tiny.batch([7, 2, 5]),
            assistant_model=draft,
            custom_generate=folder,
            trust_remote_code=True,
            ahsd_config=config,
            do_sample=True,
            max_new_tokens=12,
            return_dict_in_generate=True,
        )

    ours, theirs = sample(hf_ahsd.STRATEGY), sample(str(exported))
    assert torch.equal(ours.sequences, theirs.sequences)
    assert len(theirs.ahsd_stats.trace) == 36
    assert theirs.ahsd_stats.core_forward


def test_the_folder_runs_the_installed_package(exported, model):
    folder = {"custom_generate": str(exported), "trust_remote_code": True}
    output = model.generate(
        **tiny.batch([5]), **folder, max_new_tokens=3, return_dict_in_generate=True
    )
    assert type(output.ahsd_stats) is hf_ahsd.AHSDStats


def test_the_code_is_one_file_that_needs_only_torch_and_transformers(exported):
    # With a second file there would be a second warning, and a download could stop between them.
    [file] = (exported / "custom_generate").glob("*.py")
    assert check_imports(file) == []
    for module in re.findall(r"^SOURCES\['(.*)'\]", file.read_text(), re.MULTILINE):
        source = Path(hf_ahsd.__file__).parent / f"{module.replace('.', '/')}.py"
        # What a function imports for itself serves options that only the installed package has.
        imported = re.findall(r"^(?:from|import) (\w+)", source.read_text(), re.MULTILINE)
        with_transformers = "filelock huggingface_hub numpy regex safetensors tokenizers tqdm"
        allowed = {"hf_ahsd", "torch", "transformers", *with_transformers.split()}
        assert set(imported) - sys.stdlib_module_names <= allowed
        assert source.read_text() in file.read_text()


def test_the_card_is_filled_from_the_results_and_keeps_text_as_text(results, tmp_path, saved_pair):
    assert run("export", tmp_path, "--results", results, "--repo-id", "me/ahsd") == 0
    card = ModelCard.load(tmp_path / "README.md")
    assert card.data.library_name == "transformers"
    assert "custom_generate" in card.data.tags
    figures = json.loads(results.read_text())["overall"]["ahsd 0"]
    rate, speedup = figures["tokens_per_second"]["value"], figures["speedup"]
    assert f"| ahsd 0 | {rate:.1f} " in card.text
    assert f"Exact mode runs at {speedup:.2f}x the speed of plain decoding" in card.text
    assert r"\<img src=x\>\|\[a\](b) \# {{ 7 \* 7 }}" in card.text
    assert "custom_generate='me/ahsd'" in card.text
    assert "too small to tell" in card.text
    assert saved_pair[1] not in card.text


def test_the_card_describes_and_runs_what_was_measured(saved_pair, tmp_path, monkeypatch):
    shutil.copytree(Path(saved_pair[1]).parent, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    lora = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False)
    peft.get_peft_model(tiny.build(vocab_size=257), lora).save_pretrained("lora")
    measured = {"adapter": "lora", "target_precision": "int8", "max_divergence": [0.1, 0.3]}
    evaluate(model="model", draft="draft", data=["Hi"], max_new_tokens=4, output="e", **measured)
    assert run("export", "hub", "--results=e/results.json", "--max-divergence=0.1") == 0
    card = Path("hub/README.md").read_text()
    assert "The target is model in int8 with the adapter lora" in card
    assert "AHSD ran on the compiled core" in card
    [code] = re.findall(r"```python\n(.*?)```", card, re.DOTALL)
    assert re.findall(r"max_divergence=([\d.]+)", code) == ["0.1"]
    exec(code, names := {})
    assert isinstance(names["model"], peft.PeftModel)
    assert quantized_layers(names["model"])


def test_without_results_the_card_claims_nothing(exported):
    text = (exported / "README.md").read_text()
    assert "Nothing has been measured" in text
    assert "{{" not in text


def test_a_second_export_updates_its_own_files_only(exported, results, capsys):
    (exported / "notes.txt").write_text("mine")
    assert run("export", exported, "--results", results) == 0
    assert "Measured on mine.jsonl" in (exported / "README.md").read_text()
    assert (exported / "notes.txt").read_text() == "mine"

    (exported / "README.md").write_text("my words")
    assert run("export", exported) == 2
    assert "README.md has been edited" in capsys.readouterr().err
    assert (exported / "README.md").read_text() == "my words"
    assert (exported / "custom_generate" / "generate.py").exists()


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "No such file"),
        ("", "cannot be used"),
        ("[]", "not a results.json"),
        ('{"format": "hf-ahsd-results", "version": 2}', "upgrade"),
        ('{"format": "hf-ahsd-results", "version": 1}', "incomplete"),
    ],
)
def test_bad_results_write_nothing(content, cause, tmp_path, capsys):
    if content is not None:
        (tmp_path / "results.json").write_text(content)
    assert run("export", tmp_path / "hub", "--results", tmp_path / "results.json") == 2
    assert cause in capsys.readouterr().err
    assert not (tmp_path / "hub").exists()


def test_the_folders_own_copy_chooses_a_draft(exported, model, inputs):
    arguments = {**inputs, "max_new_tokens": 6, "return_dict_in_generate": True}
    loader = runpy.run_path(exported / "custom_generate" / "generate.py")
    generate = loader["load"]("frontend.strategy.custom_generate.generate").generate
    output = generate(model, **arguments, assistant_model="auto", local_files_only=True)
    assert type(output.ahsd_stats) is not hf_ahsd.AHSDStats
    assert output.sequences.equal(model.generate(**arguments).sequences)
    assert "drafts" in output.ahsd_stats.draft_choice
