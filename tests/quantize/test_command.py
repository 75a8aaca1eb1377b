"""`hf-ahsd quantize`, and quantized targets in the other commands."""

import json
import os
import signal

import peft
import pytest
import torch
import transformers
from transformers import AutoModelForCausalLM

import hf_ahsd
from hf_ahsd.frontend import calibration_text as text
from hf_ahsd.quantize.layers import precision_of
from tests import families, tiny
from tests.commands import read_rows, run, write_rows
from tests.kernels.test_kernels import error
from tests.quantize.test_checkpoint import logits


@pytest.fixture(autouse=True)
def _quick_and_fresh(monkeypatch, tmp_path):
    monkeypatch.setattr(text, "_ROW_LENGTH", 16)
    monkeypatch.setattr("hf_ahsd.quantize.int4.progress.cache_folder", lambda: tmp_path / "cache")
    monkeypatch.chdir(tmp_path)
    write_rows(tmp_path / "in.jsonl", [{"prompt": f"Count to {n}"} for n in range(4)])


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["int8", "int4"])
def test_it_writes_a_folder_that_serves_as_target_and_draft(
    saved_pair, precision, tmp_path, capsys
):
    quantize = ["quantize", "--precision", precision, "--model"]
    for name, source in (("model", saved_pair[1]), ("draft", saved_pair[3])):
        assert run(*quantize, source, "--output", name) == 0
    printed = capsys.readouterr().out
    assert "MB of weights" in printed and "are not the original model's choice" in printed
    assert not list(tmp_path.glob("cache/int4/*"))
    readme = (tmp_path / "model/README.md").read_text()
    assert f"model in {precision}" in readme and "import hf_ahsd" in readme
    assert saved_pair[1] not in readme
    assert len({file.stat().st_mode for file in (tmp_path / "model").iterdir()}) == 1
    assert run(*quantize, saved_pair[1], "--output=model") == 2
    assert run(*quantize, "model", "--output=twice") == 2

    options = ["--data=in.jsonl", "--max-new-tokens=16", "--max-divergence=0", "--output"]
    folders = ["--model=model", "--draft=draft"]
    assert run("generate", *folders, *options, "a.jsonl") == 0
    assert run("generate", *saved_pair, "--target-precision", precision, *options, "b.jsonl") == 0
    saved, lean = (read_rows(tmp_path / name) for name in ("a.jsonl", "b.jsonl"))
    assert [row["tokens"] for row in saved] == [row["tokens"] for row in lean]
    assert run("calibrate", *folders, *options, "profile.json") == 0
    assert run("eval", *folders, *options, "evaluation") == 0
    assert run("export", "exported", "--results=evaluation/results.json") == 0
    assert f"{precision.capitalize()}Config()" in (tmp_path / "exported/README.md").read_text()
    other = {"int8": "int4", "int4": "int8"}[precision]
    assert run("generate", "Hi", "--model=model", "--target-precision", other) == 2


@pytest.mark.slow
def test_an_evaluation_judges_int4_by_the_original_weights(saved_pair, tmp_path):
    options = [*saved_pair, "--data=in.jsonl", "--max-new-tokens=16", "--max-divergence=0"]
    assert run("eval", *options, "--target-precision=int4", "--output=alone") == 0
    assert run("eval", *options, "--compare=int4", "--output=beside") == 0
    alone, beside = (
        json.loads((tmp_path / name / "results.json").read_text())["overall"]
        for name in ("alone", "beside")
    )
    assert beside["plain"]["regret"]["value"] == 0 < beside["ahsd 0 int4"]["regret"]["value"]
    assert alone["ahsd 0"]["regret"]["value"] == beside["ahsd 0 int4"]["regret"]["value"]


@pytest.mark.slow
def test_the_same_seed_and_data_give_the_same_folder(saved_pair, tmp_path, capsys):
    quantize = ["quantize", "--precision=int4", "--model", saved_pair[1]]
    recipes = {"a": [], "b": ["--seed=0"], "c": ["--seed=1"], "d": ["--data=in.jsonl"]}
    for name, options in recipes.items():
        assert run(*quantize, *options, "--output", name) == 0
    a, b, c, d = ((tmp_path / name / "model.safetensors").read_bytes() for name in recipes)
    assert a == b and len({a, c, d}) == 3
    write_rows(tmp_path / "bad.jsonl", [{"prompt": "One"}, {"prompt": None, "id": 2}])
    for options, cause in (
        (["--precision=int4", "--data=bad.jsonl"], "Row 2 of bad.jsonl"),
        (["--precision=int4", "--limit=2"], "--limit needs --data"),
        (["--precision=int8", "--seed=0"], "--seed needs --precision int4"),
    ):
        assert run("quantize", "--model", saved_pair[1], *options, "--output=e") == 2
        assert cause in capsys.readouterr().err


def test_an_adapter_is_merged(saved_pair):
    config = peft.LoraConfig(target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    plain = logits(model := AutoModelForCausalLM.from_pretrained(saved_pair[1]))
    (tuned := peft.get_peft_model(model, config)).save_pretrained("adapter")
    assert run("quantize", "--model", saved_pair[1], "--adapter=adapter", "--output=merged") == 0
    merged = logits(AutoModelForCausalLM.from_pretrained("merged"))
    assert error(merged, logits(tuned)) < 0.12 < error(merged, plain)


def test_sigterm_leaves_nothing(saved_pair, tmp_path, monkeypatch):
    def end(*_):
        assert list(tmp_path.glob("out/.hf-ahsd-saving-*/model.safetensors"))
        os.kill(os.getpid(), signal.SIGTERM)

    monkeypatch.setattr("hf_ahsd.cli.export.quantized_folder._readme", end)
    with pytest.raises(SystemExit, match="143"):
        run("quantize", "--model", saved_pair[1], "--output=out/int8")
    assert not list((tmp_path / "out").iterdir())


@pytest.mark.slow
def test_a_speech_model_is_quantized_with_its_processor(capsys):
    assert run("quantize", "--model=openai/whisper-tiny", "--output=int8") == 0
    assert precision_of(transformers.AutoModelForSpeechSeq2Seq.from_pretrained("int8")) == "int8"
    assert transformers.AutoProcessor.from_pretrained("int8").feature_extractor
    assert run("generate", "Hi", "--model=int8") == 2
    assert "takes audio" in capsys.readouterr().err


def test_a_command_reads_the_text_model_of_a_multimodal_folder(capsys):
    model = families.build(
        "qwen3_5",
        text_config=families.FAMILIES["qwen3_5"].settings["text_config"] | {"vocab_size": 257},
    )
    hf_ahsd.pack_weights(model, "int8")
    for each in (model, tiny.byte_tokenizer()):
        each.save_pretrained("int8")
    assert torch.equal(logits(AutoModelForCausalLM.from_pretrained("int8")), logits(model))
    assert run("generate", "Hi", "--model=int8", "--max-new-tokens=4") == 0
    assert "4 tokens in" in capsys.readouterr().out
