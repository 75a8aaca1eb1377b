"""Int8 through `from_pretrained` and `save_pretrained`."""

import json
import subprocess
import sys
from collections.abc import Mapping

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModel, AutoModelForCausalLM
from transformers.utils.quantization_config import QuantizationMethod

import hf_ahsd
from hf_ahsd.quantize.layers import QuantizedExperts, quantized_layers
from hf_ahsd.support.workload import Workload
from tests import families, tiny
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
    with pytest.raises(ValueError, match="it has 14 of 15 quantized tensors"):
        AutoModel.from_pretrained(folder)


def test_a_newer_format_is_refused(folder):
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"]["format_version"] += 1
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(ValueError, match=r"format version 2.*Upgrade hf_ahsd"):
        AutoModelForCausalLM.from_pretrained(folder)


@pytest.mark.slow
@pytest.mark.parametrize("first", ["", "import hf_ahsd"])
def test_a_folder_loads_only_after_the_import(folder, first):
    code = f"{first}\nimport transformers as t\nt.LlamaForCausalLM.from_pretrained('{folder}')"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (result.returncode == 0) == bool(first)
    assert ("hf_ahsd_int8" in result.stderr) != bool(first)


@pytest.mark.parametrize("device_map", ["cpu:0", "balanced", {"": torch.device("cpu")}])
def test_any_name_for_the_cpu_is_taken_and_another_device_is_not_quantized_for(
    device_map, tmp_path
):
    tiny.build().save_pretrained(tmp_path)
    int8 = {"quantization_config": hf_ahsd.Int8Config()}
    assert quantized_layers(
        AutoModelForCausalLM.from_pretrained(tmp_path, device_map=device_map, **int8)
    )
    with pytest.raises(ValueError, match="for CPU models"):
        AutoModelForCausalLM.from_pretrained(tmp_path, device_map="meta", **int8)


@pytest.mark.parametrize("name", ["llama", "tied", "mixtral"])
def test_quantized_weights_are_counted_and_can_become_floats(name):
    floats, model = MODELS[name](), packed(MODELS[name]())
    for options in ({}, {"exclude_embeddings": True}):
        assert model.num_parameters(**options) == floats.num_parameters(**options)
    assert model.num_parameters(only_trainable=True) == 0
    assert floats.num_parameters() < model.get_memory_footprint() < floats.get_memory_footprint()
    expected = logits(model)
    assert error(logits(model.dequantize()), expected) < 0.12
    assert model.state_dict().keys() == floats.state_dict().keys()


def test_loaded_weights_do_not_stay_in_their_file(folder):
    layers = quantized_layers(AutoModelForCausalLM.from_pretrained(folder))
    assert {layer.quantized.panels.data_ptr() % 64 for layer in layers} == {0}


def test_another_librarys_quantized_model_is_refused(model):
    model.quantization_method = QuantizationMethod.BITS_AND_BYTES
    with pytest.raises(ValueError, match="quantized with bitsandbytes already"):
        packed(model)
    assert not quantized_layers(model)


class Offloaded(Mapping):
    """As compressed-tensors keeps a layer's tensors. It is no dict."""

    def __init__(self, tensors):
        self.tensors = tensors

    def __getitem__(self, name):
        return self.tensors[name]

    def __iter__(self):
        return iter(self.tensors)

    def __len__(self):
        return len(self.tensors)


def test_a_layer_may_keep_its_tensors_in_any_mapping(model):
    expected, layer = Workload.of(model), model.model.layers[0].mlp.up_proj
    vars(layer).update({key: Offloaded(vars(layer)[key]) for key in ("_parameters", "_buffers")})
    assert Workload.of(model) == expected


@pytest.mark.parametrize("fault", ["fp8", "scales", "nan"])
def test_weights_that_would_become_garbage_are_refused_by_name(model, fault, tmp_path):
    model.save_pretrained(tmp_path)
    tensors, name = model.state_dict(), "model.layers.1.mlp.up_proj.weight"
    if fault == "nan":
        tensors[name][3, 3] = torch.nan
        with pytest.raises(ValueError, match=name):
            packed(model)
    else:
        tensors[f"{name}_scale"] = torch.ones(1)
        tensors[name] = tensors[name].to(torch.float8_e4m3fn if fault == "fp8" else torch.half)
    save_file(tensors, tmp_path / "model.safetensors", {"format": "pt"})
    with pytest.raises(ValueError, match=name):
        AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=hf_ahsd.Int8Config())


@pytest.mark.parametrize(
    "change", [{"vocab_size": 40}, {"vocab_size": 50}, {"num_hidden_layers": 1}]
)
@pytest.mark.parametrize("name", ["llama", "tied"])
def test_a_config_that_does_not_fit_the_tensors_is_named(name, change, tmp_path):
    packed(MODELS[name]()).save_pretrained(tmp_path)
    config = json.loads((path := tmp_path / "config.json").read_text())
    path.write_text(json.dumps(config | change))
    with pytest.raises(ValueError, match=r"does not fit .*config\.json"):
        AutoModelForCausalLM.from_pretrained(tmp_path)
