"""A target in int4: the ways to get one, its folder, and what it does among other code."""

import copy
import json
import pickle

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForImageTextToText

import hf_ahsd
from hf_ahsd.frontend import calibration_text as text
from hf_ahsd.quantize.int4 import conversion
from hf_ahsd.quantize.int4.progress import Progress
from hf_ahsd.quantize.layers import precision_of, quantized_layers
from hf_ahsd.quantize.weight import QuantizedWeight
from tests import families, tiny
from tests.kernels.test_kernels import error
from tests.quantize.test_checkpoint import MODELS, logits
from tests.quantize.test_int8 import packed, t5

DECODERS = {name: build for name, build in MODELS.items() if name != "t5"} | {
    name: lambda name=name: families.build(name, tie_word_embeddings=True)
    for name in ("gemma4_text", "qwen3_5", "gemma4", "lfm2")
}


@pytest.fixture(autouse=True)
def _quick_and_fresh(monkeypatch, tmp_path):
    monkeypatch.setattr(text, "_ROW_LENGTH", 16)
    monkeypatch.setattr("hf_ahsd.quantize.int4.progress.cache_folder", lambda: tmp_path / "cache")


def in_int4(model, config="int4"):
    hf_ahsd.pack_weights(model, config)
    return model


def stored_bytes(model):
    return [layer.quantized.panels.numpy().tobytes() for layer in quantized_layers(model)]


@pytest.fixture(params=[False, True], ids=["untied", "tied"])
def floats(request):
    return tiny.build(tie_word_embeddings=request.param).bfloat16()


@pytest.fixture
def folder(floats, tmp_path):
    in_int4(floats).save_pretrained(tmp_path / "int4")
    return tmp_path / "int4"


@pytest.mark.slow
@pytest.mark.parametrize("name", DECODERS)
def test_loading_packing_and_saving_give_the_same_bits(name, tmp_path, monkeypatch):
    DECODERS[name]().bfloat16().save_pretrained(tmp_path / "floats")
    load = type(DECODERS[name]()).from_pretrained
    original = load(tmp_path / "floats")
    before, count = logits(original), original.num_parameters()
    loaded = load(tmp_path / "floats", quantization_config=hf_ahsd.Int4Config())
    expected = logits(loaded)
    assert precision_of(loaded) == "int4"
    assert error(expected, before) < 0.5
    monkeypatch.setattr("hf_ahsd.quantize.int4.progress.cache_folder", lambda: tmp_path / "other")
    assert torch.equal(logits(in_int4(original)), expected)
    original.save_pretrained(tmp_path / "int4", max_shard_size="20KB")
    again, report = load(tmp_path / "int4", output_loading_info=True)
    assert not any(report.values())
    assert torch.equal(logits(again), expected)
    assert loaded.num_parameters() == again.num_parameters() == count
    assert error(logits(again.dequantize()), expected) < 0.15
    assert not quantized_layers(again) and again.num_parameters() == count


@pytest.mark.parametrize("name", ["mamba", "bloom", "qwen3_next", "falcon_h1"])
def test_a_family_that_the_core_lacks_takes_it_too(name):
    before = logits(model := families.build(name))
    assert error(logits(in_int4(model)), before) < 0.5
    assert precision_of(model) == "int4"


def test_the_seed_and_the_data_decide_the_weights_and_the_data_is_not_saved(tmp_path):
    recipes = [{}, {"seed": 1}, {"calibration": [[41, 42, 43] * 9, [7]]}]
    models = [in_int4(tiny.build(), hf_ahsd.Int4Config(**each)) for each in recipes]
    assert len({tuple(stored_bytes(each)) for each in models}) == 3
    models[2].save_pretrained(tmp_path)
    saved = json.loads((tmp_path / "config.json").read_text())["quantization_config"]
    assert saved.keys() == {"quant_method", "format_version", "tensors", "shapes", "requires"}


def test_the_users_texts_are_cut_into_rows_and_continued(model):
    config = hf_ahsd.Int4Config([list(range(20, 40)), [5, 6]])
    rows = text.write_text(packed(model), config, 5).tolist()
    assert [len(row) for row in rows] == [16] * 5
    assert (rows[0], rows[1][:4], rows[2][:2]) == (list(range(20, 36)), [36, 37, 38, 39], [5, 6])
    assert rows[3] != rows[4]


def test_a_conversion_that_was_cut_off_goes_on_and_none_is_done_twice(tmp_path, monkeypatch):
    expected = stored_bytes(in_int4(tiny.build()))
    [steps] = (tmp_path / "cache/int4").iterdir()
    assert steps.stat().st_mode & 0o077 == 0
    for file in steps.iterdir():
        file.unlink()
    model, rounded, of = packed(tiny.build()), [], QuantizedWeight.of

    def counted(floats, format="int8", tokens=None):
        rounded.extend([floats.shape] * (format == "int4"))
        if len(rounded) == 6 and format == "int4":
            raise KeyboardInterrupt
        return of(floats, format, tokens)

    monkeypatch.setattr(QuantizedWeight, "of", counted)
    before = logits(model)
    with pytest.raises(KeyboardInterrupt):
        in_int4(model)
    assert torch.equal(logits(model), before)
    monkeypatch.setattr(conversion, "text_writer", None)
    (steps / "model.layers.0.self_attn.q_proj").write_bytes(b"")  # as after a loss of power
    assert stored_bytes(in_int4(model)) == stored_bytes(in_int4(tiny.build())) == expected
    assert len(rounded) == 14 + 2


def test_the_spare_bits_go_to_the_layer_that_matters(model):
    for number, layer in enumerate(model.model.layers):
        layer.self_attn.o_proj.weight.data *= 0.01
        layer.mlp.down_proj.weight.data *= 0.01 if number else 1
    kept = [
        name
        for name, layer in in_int4(model).model.layers.named_modules()
        if hasattr(layer, "quantized") and layer.quantized.format == "int8"
    ]
    assert any(name.startswith("0.mlp.") for name in kept)
    assert not any(name.startswith("1.") for name in kept)


def test_a_missing_or_short_tensor_is_named(folder):
    file = folder / "model.safetensors"
    tensors = {name: value.clone() for name, value in load_file(file).items()}
    tensors.pop("model.rotary_emb.inv_freq")  # which only a model that was cast has
    for name, tensor in tensors.items():
        others = {k: v for k, v in tensors.items() if k != name}
        save_file(others, file, {"format": "pt"})
        with pytest.raises(ValueError, match=f"int4 model is incomplete: it lacks {name}"):
            AutoModelForCausalLM.from_pretrained(folder)
        save_file(others | {name: tensor[:-1].clone()}, file, {"format": "pt"})
        with pytest.raises(ValueError, match=f"{name} is damaged, or does not fit"):
            AutoModelForCausalLM.from_pretrained(folder)


def test_a_folder_runs_without_the_core_and_without_its_head(folder, monkeypatch):
    expected = logits(AutoModelForCausalLM.from_pretrained(folder))
    monkeypatch.setenv("HF_AHSD_ISA", "torch")
    model = AutoModelForCausalLM.from_pretrained(folder)
    assert torch.equal(logits(model), expected)
    inputs = tiny.batch([5])
    tiny.assert_equals_plain(model, None, inputs, max_new_tokens=8)
    assert torch.equal(AutoModel.from_pretrained(folder)(**inputs)[0], model.model(**inputs)[0])


def test_on_another_device_a_folder_becomes_floats(folder, floats):
    model = AutoModelForCausalLM.from_pretrained(folder, device_map="meta", dtype=torch.bfloat16)
    assert {(each.device.type, each.dtype) for each in model.parameters()} == {
        ("meta", torch.bfloat16)
    }
    assert type(model.lm_head) is torch.nn.Linear and not hasattr(
        model.config, "quantization_config"
    )
    assert model.num_parameters() == floats.num_parameters()
    with pytest.raises(ValueError, match="one device"):
        AutoModelForCausalLM.from_pretrained(folder, device_map={"model": "cpu", "lm_head": "meta"})


def test_it_can_be_copied_tied_resized_and_adapted(floats):
    config = peft.LoraConfig(target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    expected = logits(model := in_int4(floats))
    model.tie_weights()
    loaded = in_int4(tiny.noised(copy.deepcopy(model).dequantize(torch.bfloat16)))
    loaded.load_state_dict(model.state_dict())
    for clone in (copy.deepcopy(model), pickle.loads(pickle.dumps(model)), loaded):
        assert torch.equal(logits(clone), expected)
    model.resize_token_embeddings(60)
    assert error(logits(model)[..., : tiny.VOCABULARY], expected) < 0.05
    tuned = peft.get_peft_model(loaded, config).eval()
    assert error(logits(tuned), expected) > 0.1
    for each in (model, tuned):
        assert tiny.ahsd(each, None, tiny.batch([5]), max_new_tokens=4).ahsd_stats.core_forward


def test_a_multimodal_model_keeps_its_tower_in_int8(tmp_path):
    in_int4(families.build("qwen3_5")).save_pretrained(tmp_path / "int4")
    whole = AutoModelForImageTextToText.from_pretrained(tmp_path / "int4")
    assert precision_of(whole.model.visual) == "int8"
    assert torch.equal(
        logits(AutoModelForCausalLM.from_pretrained(tmp_path / "int4")), logits(whole)
    )


def test_what_is_refused_changes_nothing(model):
    attempts = {
        "decoder-only language model": (t5(), "int4"),
        "not a LlamaModel": (model.model, "int4"),
        "outside the vocabulary": (model, hf_ahsd.Int4Config([[999]])),
    }
    for cause, (each, precision) in attempts.items():
        with pytest.raises(ValueError, match=cause):
            hf_ahsd.pack_weights(each, precision)
        assert not quantized_layers(each)
    with pytest.raises(ValueError, match="token ids for each text"):
        hf_ahsd.Int4Config(["Some text"])
    with pytest.raises(ValueError, match="packed to int4 already"):
        hf_ahsd.pack_weights(in_int4(model), "int8")


def test_a_users_calibration_text_is_never_on_the_disk(model, tmp_path):
    config = tiny.int4_config()
    in_int4(model, config)
    kept = [file.read_bytes() for file in (tmp_path / "cache").rglob("*") if file.is_file()]
    pieces = torch.tensor(config.calibration).view(-1, 8).numpy()
    assert len(kept) > 5 and not any(piece.tobytes() in each for piece in pieces for each in kept)


def test_the_end_of_one_conversion_leaves_the_files_of_another(model):
    hf_ahsd.pack_weights(model, "int8")
    first, second = (Progress(model, hf_ahsd.Int4Config()) for _ in range(2))
    with second.in_use():
        second.step("one", lambda: torch.ones(1))
        first.delete()
        second.step("two", lambda: torch.ones(1))
        assert second.read("one") == 1
    second.delete()
    assert second.read("one") is None
