"""Int8 through `from_pretrained` and `save_pretrained`."""

import json
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModel, AutoModelForCausalLM

import hf_ahsd
from hf_ahsd.quantize.layers import QuantizedExperts, quantized_layers
from tests import families, tiny
from tests.commands import read_rows, run, write_rows
from tests.kernels.test_kernels import error
from tests.quantize.test_int8 import packed, t5

EXPERTS = {"moe_intermediate_size": 32, "num_experts": 4, "num_experts_per_tok": 2}
OSS = {"intermediate_size": 40, "num_local_experts": 4, "num_key_value_heads": 2, "head_dim": 8}
MODELS = {
    "llama": tiny.build,
    "tied": lambda: tiny.build(tie_word_embeddings=True),
    "odd sizes": lambda: tiny.build("qwen2", intermediate_size=50, vocab_size=53),
    "gpt2": lambda: tiny.build("gpt2", tie_word_embeddings=True),
    "gpt_neox": lambda: tiny.build("gpt_neox"),
    "mixtral": lambda: tiny.build("mixtral"),
    "qwen3_moe": lambda: tiny.build("qwen3_moe", num_key_value_heads=2, **EXPERTS),
    "gpt_oss": lambda: tiny.build("gpt_oss", attention="eager", **OSS),
    "llama4": lambda: families.build("llama4_text"),
    "t5": t5,
}
WITH_EXPERTS = ("mixtral", "qwen3_moe", "gpt_oss", "llama4")


@torch.no_grad()
def logits(model):
    inputs = tiny.batch([9])
    inputs |= {"decoder_input_ids": inputs["input_ids"]} if model.config.is_encoder_decoder else {}
    return model(**inputs).logits


@pytest.fixture
def folder(tmp_path):
    packed(tiny.build()).save_pretrained(tmp_path / "int8")
    return tmp_path / "int8"


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", MODELS)
def test_loading_packing_and_saving_give_the_same_bits(name, dtype, tmp_path):
    MODELS[name]().save_pretrained(tmp_path / "floats")
    load = type(MODELS[name]()).from_pretrained
    original = load(tmp_path / "floats", dtype=dtype)
    original.save_pretrained(tmp_path / "floats")
    before = logits(original)
    loaded = load(tmp_path / "floats", quantization_config=hf_ahsd.Int8Config())
    expected = logits(loaded)
    assert 0 < error(expected, before) < 0.3
    assert any(type(each) is QuantizedExperts for each in quantized_layers(loaded)) == (
        name in WITH_EXPERTS
    )
    assert torch.equal(logits(packed(original)), expected)
    for at, model in enumerate((loaded, original)):
        model.save_pretrained(tmp_path / f"{at}", max_shard_size="20KB" if at else "1GB")
        again, report = load(tmp_path / f"{at}", output_loading_info=True)
        assert not any(report.values())
        assert torch.equal(logits(again), expected)
    again.save_pretrained(tmp_path / "again")
    assert torch.equal(logits(load(tmp_path / "again")), expected)


@pytest.mark.parametrize("name", WITH_EXPERTS)
def test_experts_decode_exactly_and_their_routers_stay(name):
    model = MODELS[name]()
    draft, weights = tiny.noised(model), dict(model.named_parameters())
    routers = {k: v.clone() for k, v in weights.items() if "router" in k or ".gate." in k}
    inputs, model = tiny.batch([6]), packed(model)
    drafted, alone = (tiny.ahsd(model, each, inputs, max_new_tokens=16) for each in (draft, None))
    [text] = drafted.sequences.tolist()
    assert [text] == alone.sequences.tolist()
    # The core's keys are rounded, so a near-tie may go the other way.
    assert max(tiny.recount(model, text[:6], text[6:])) < 0.05
    assert routers
    assert all(torch.equal(model.get_parameter(k), v) for k, v in routers.items())
    assert not any(weight.dim() == 3 for weight in model.parameters())


def test_the_file_is_the_same_on_every_instruction_set(folder, tmp_path, instruction_set):
    packed(tiny.build()).save_pretrained(tmp_path / "here")
    files = (each / "model.safetensors" for each in (folder, tmp_path / "here"))
    assert len({file.read_bytes() for file in files}) == 1


def test_a_file_that_is_cut_off_is_refused(folder):
    file = folder / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-100])
    with pytest.raises(ValueError, match=r"model\.safetensors is damaged or cut off"):
        AutoModelForCausalLM.from_pretrained(folder)


def test_any_missing_tensor_is_named(folder):
    file = folder / "model.safetensors"
    tensors = {name: value.clone() for name, value in load_file(file).items()}
    assert {"lm_head.exact_rows", "model.embed_tokens.weight", "model.norm.weight"} < set(tensors)
    for missing in tensors:
        save_file({k: v for k, v in tensors.items() if k != missing}, file, {"format": "pt"})
        with pytest.raises(ValueError, match=f"incomplete: it lacks {missing}"):
            AutoModelForCausalLM.from_pretrained(folder)


def test_a_model_with_another_head_misses_no_int8_tensor(folder):
    file = folder / "model.safetensors"
    tensors = {name: value.clone() for name, value in load_file(file).items()}
    del tensors["model.layers.1.mlp.up_proj.weight"]
    save_file(tensors, file, {"format": "pt"})
    with pytest.raises(ValueError, match="it has 14 of 15 int8 tensors"):
        AutoModel.from_pretrained(folder)


def test_a_newer_format_and_another_device_are_refused(folder):
    with pytest.raises(ValueError, match="for CPU models"):
        AutoModelForCausalLM.from_pretrained(folder, device_map="meta")
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"]["format_version"] += 1
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(ValueError, match=r"format version 2.*Upgrade hf_ahsd"):
        AutoModelForCausalLM.from_pretrained(folder)


@pytest.mark.parametrize("first", ["", "import hf_ahsd"])
def test_a_folder_loads_only_after_the_import(folder, first):
    code = f"{first}\nimport transformers as t\nt.LlamaForCausalLM.from_pretrained('{folder}')"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (result.returncode == 0) == bool(first)
    assert ("hf_ahsd_int8" in result.stderr) != bool(first)


def test_the_command_writes_a_folder_that_serves_as_target_and_draft(saved_pair, tmp_path, capsys):
    for name, source in (("model", saved_pair[1]), ("draft", saved_pair[3])):
        assert run("quantize", "--model", source, "--output", tmp_path / name) == 0
    printed = capsys.readouterr().out
    assert "MB of weights" in printed and "are not the original model's choice" in printed
    assert run("quantize", "--model", saved_pair[1], "--output", tmp_path / "model") == 2
    assert run("quantize", "--model", tmp_path / "model", "--output", tmp_path / "twice") == 2

    data = write_rows(tmp_path / "in.jsonl", [{"prompt": f"Count to {n}"} for n in range(4)])
    options = ["--data", data, "--max-new-tokens=16", "--max-divergence=0", "--output"]
    folders = ["--model", tmp_path / "model", "--draft", tmp_path / "draft"]
    assert run("generate", *folders, *options, tmp_path / "a.jsonl") == 0
    assert (
        run("generate", *saved_pair, "--target-precision=int8", *options, tmp_path / "b.jsonl") == 0
    )
    saved, lean = (read_rows(tmp_path / name) for name in ("a.jsonl", "b.jsonl"))
    assert [row["tokens"] for row in saved] == [row["tokens"] for row in lean]
    assert run("calibrate", *folders, *options, tmp_path / "profile.json") == 0
    assert run("eval", *folders, *options, tmp_path / "evaluation") == 0
