"""GGUF files: each architecture, each type of tensor, each way to name one, and damaged ones."""

import shutil
import struct
from pathlib import Path

import gguf
import huggingface_hub
import numpy as np
import peft
import pytest
import torch
from gguf import GGMLQuantizationType as Type
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import hf_ahsd
from hf_ahsd.drafts.auto.candidates import list_candidates
from hf_ahsd.executor.forward.selection import why_not_core
from hf_ahsd.quantize.imported.gguf.finding import gguf_files as find
from hf_ahsd.quantize.imported.gguf.reading import GgufModel
from hf_ahsd.quantize.layers import precision_of, quantized_layers
from hf_ahsd.quantize.weight import QuantizedWeight
from tests import tiny
from tests.commands import read_rows, run, write_rows
from tests.kernels.test_kernels import error
from tests.quantize.imported.gguf_files import ARCHITECTURES, build, write

pytestmark = pytest.mark.filterwarnings("ignore:.*times the size")
FOUR_BITS = "Q4_0 Q4_1 Q4_K IQ4_NL IQ4_XS MXFP4".split()
OTHERS = "Q8_0 Q5_0 Q5_1 Q5_K Q6_K Q2_K Q3_K IQ3_S IQ2_XS TQ2_0 NVFP4".split()


@torch.no_grad()
def logits(model):
    return model(**tiny.batch([40], vocabulary=258)).logits[0]


@pytest.fixture
def file(tmp_path):
    return write(tmp_path / "tiny-Q4_0.gguf", "llama", build("llama"), Type.Q4_0)


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_each_architecture_is_the_model_that_was_converted(name, tmp_path):
    original = build(name)
    model, _ = hf_ahsd.load(write(tmp_path / "floats.gguf", name, original))
    assert (type(model), precision_of(model)) == (type(original), None)
    assert error(logits(model), logits(original)) < 1e-5

    path = write(tmp_path / "blocks.gguf", name, original, Type.Q4_1)
    (model, _), (floats, _) = hf_ahsd.load(path), hf_ahsd.load(path, dtype=torch.float32)
    assert (precision_of(model), precision_of(floats)) == ("block4", None)
    # By the median, since rounding may give a token another expert.
    assert torch.tensor([*map(error, logits(model), logits(floats))]).median() < 0.06
    rounded = [
        x
        for x, y in model.named_modules()
        if y in quantized_layers(model) and y.quantized.format == "int8"
    ]
    assert all(
        any(part in x for part in ("embed", "wte", "lm_head", "attn.out_proj")) for x in rounded
    )
    assert name in ("gemma2", "gpt2") or why_not_core(model) is None


@pytest.mark.parametrize("name", FOUR_BITS + OTHERS)
def test_each_type_has_the_numbers_that_its_library_reads(name, tmp_path):
    kind, rng = Type[name], np.random.default_rng(0)
    block, size = gguf.GGML_QUANT_SIZES[kind]
    candidates = rng.integers(256, size=(2**21 // size, size), dtype=np.uint8)
    with np.errstate(all="ignore"):
        peaks = np.abs(gguf.dequantize(candidates, kind)).max(1)
    data = candidates[(peaks > 0.1) & (peaks < 1000)][: 2 * 35 * 512 // block].reshape(2, 35, -1)
    writer = gguf.GGUFWriter(path := tmp_path / "one.gguf", "llama")
    writer.add_tensor("w", data, raw_dtype=kind)
    writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_tensors_to_file()
    writer.close()

    stored, expected = GgufModel([path]).tensors["w"], torch.from_numpy(gguf.dequantize(data, kind))
    assert error(stored.floats(), expected) < 1e-6
    weight = QuantizedWeight.stored_as(stored.panels(keeps_blocks=True), stored.shape)
    assert weight.format == ("block4" if name in FOUR_BITS else "int8")
    # Random bytes may give a group one sign, which int8's rotation gathers in one large number.
    assert error(weight.dequantize(), expected) < (3e-4 if name in FOUR_BITS else 0.025)


def test_the_tokenizer_and_the_end_tokens_come_from_the_file_alone(file):
    tiny.merging_tokenizer().save_pretrained(file.parent)
    model, tokenizer = hf_ahsd.load(file)
    assert tokenizer.encode("ab<|im_end|>") == [257, 0]
    assert model.generation_config.eos_token_id == [256, 0]


def test_split_files_and_ollamas_blobs_are_the_same_model(file, tmp_path):
    expected, folder = logits(hf_ahsd.load(file)[0]), tmp_path / "parts"
    folder.mkdir()
    write(folder / "m-Q4_0.gguf", "llama", build("llama"), Type.Q4_0, split_max_tensors=12)
    first, second, third = sorted(folder.iterdir())
    blob = shutil.copy(file, tmp_path / "sha256-0123abcd")
    for name in (blob, first, third, folder, f"{folder}:q4_0"):
        assert torch.equal(logits(hf_ahsd.load(name)[0]), expected)
    second.unlink()
    with pytest.raises(ValueError, match=f"{second.name} is missing"):
        hf_ahsd.load(first)


def test_a_type_picks_its_file_on_the_hub(monkeypatch):
    files = ["m-Q4_K_M.gguf", "m-UD-Q4_K_M.gguf", "m-Q4_K_S.gguf", "mmproj-F16.gguf", "m-BF16.gguf"]
    files += [f"Q8_0/m-Q8_0-0000{at}-of-00002.gguf" for at in (1, 2)]
    monkeypatch.setattr(huggingface_hub, "list_repo_files", lambda *_, **__: [*files, "README.md"])
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda *parts, **_: "/".join(parts))

    def found(name):
        return [each.as_posix().removeprefix("o/m-GGUF/") for each in find(name)]

    assert (
        found("o/m-GGUF:Q4_K_M") == found("hf.co/o/m-GGUF:q4_k_m") == found("o/m-GGUF") == files[:1]
    )
    assert found("o/m-GGUF:UD-Q4_K_M") == found("o/m-GGUF/m-UD-Q4_K_M.gguf") == files[1:2]
    assert (found("o/m-GGUF:Q8_0"), found("o/m")) == (files[-2:], [])
    with pytest.raises(ValueError, match=r"no GGUF models of the type F16.*m-BF16"):
        found("o/m-GGUF:F16")


def _with_unknown_type(data):
    at = data.index(b"blk.1.ffn_up.weight") + len("blk.1.ffn_up.weight") + 4 + 16
    return data[:at] + struct.pack("<I", 141) + data[at + 4 :]


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda data: data[:-40], "cut short: it ends before the tensor output_norm.weight"),
        (lambda data: data[:900], "header of .* is damaged or cut off"),
        (lambda data: b"", "no GGUF file"),
        (lambda data: b"version https://git-lfs", "no GGUF file"),
        (_with_unknown_type, "blk.1.ffn_up.weight has the GGUF type 141"),
    ],
)
def test_a_damaged_file_is_refused_with_the_cause(file, damage, cause):
    file.write_bytes(damage(file.read_bytes()))
    with pytest.raises(ValueError, match=cause):
        hf_ahsd.load(file)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda _, x: x.pop("blk.0.attn_v.weight"), "lacks the tensor .*0.self_attn.v_proj"),
        (
            lambda _, x: x.update({"blk.0.attn_v.scale": torch.ones(1)}),
            "uses .* blk.0.attn_v.scale",
        ),
        (lambda _, x: x["blk.1.ffn_up.weight"].fill_(torch.inf), "blk.1.ffn_up.weight holds NaN"),
        (lambda x, _: x.update(feed_forward_length=64), "blk.0.ffn_gate.weight has the shape"),
        (lambda x, _: x.pop("block_count"), "lacks llama.block_count"),
    ],
)
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_file_that_is_not_whole_names_the_tensor(change, cause, tmp_path):
    with pytest.raises(ValueError, match=cause):
        hf_ahsd.load(write(tmp_path / "m.gguf", "llama", build("llama"), Type.Q4_0, change))


@pytest.mark.parametrize("name", ["llama", "gpt-oss"])
def test_it_is_saved_and_loaded_whole(name, tmp_path):
    model, _ = hf_ahsd.load(write(tmp_path / "m.gguf", name, build(name), Type.MXFP4))
    model.save_pretrained(tmp_path / "saved")
    again = AutoModelForCausalLM.from_pretrained(tmp_path / "saved")
    assert precision_of(again) == "block4"
    assert torch.equal(logits(again), logits(model))


def test_it_takes_an_adapter_and_can_draft(file):
    (model, _), draft = hf_ahsd.load(file), hf_ahsd.load_draft(file)
    before = logits(model)
    settings = peft.LoraConfig(
        target_modules=["q_proj", "down_proj"], init_lora_weights=False, lora_alpha=2
    )
    tuned, inputs = peft.get_peft_model(model, settings).eval(), tiny.batch([7, 3])
    assert error(logits(tuned), before) > 0.05
    alone, drafted = (tiny.ahsd(tuned, each, inputs, max_new_tokens=20) for each in (None, draft))
    assert torch.equal(alone.sequences, drafted.sequences)
    assert drafted.ahsd_stats.core_forward and drafted.ahsd_stats.accepted > 5


@pytest.mark.parametrize(
    "name", ["u/Qwen3-4B-GGUF:UD-Q4_K_XL", "/m/Qwen3-4B-Q4_0.gguf", "q/Qwen3-4B-AWQ"]
)
def test_auto_knows_the_heads_of_a_quantized_copy(model, name):
    def heads(name):
        model.name_or_path = name
        return {each.name for each in list_candidates(model)}

    assert heads(name) == heads("Qwen/Qwen3-4B") > heads("me/Qwen3-4B-tuned-GGUF")


def test_the_commands_take_it(file, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert run("quantize", f"--model={file}", "--output=int8") == 0
    model, _ = hf_ahsd.load("int8")
    assert precision_of(model) == "int8"
    assert error(logits(model), logits(hf_ahsd.load(file)[0])) < 0.06
    write_rows(tmp_path / "in.jsonl", [{"prompt": "abc"}])
    bulk = ["generate", f"--model={file}", f"--draft={file}", "--data=in.jsonl"]
    bulk += ["--max-new-tokens=4", "--output=out.jsonl"]
    assert run(*bulk) == 0
    assert all(row["tokens"] for row in read_rows(tmp_path / "out.jsonl"))
    write(file, "llama", tiny.noised(build("llama")), Type.Q4_0)
    assert run(*bulk) == 2
    assert run("generate", "Hi", "--model=other.gguf") == 2
    assert "no file other.gguf" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["gguf", "gptq"])
def test_a_folder_of_version_1_still_gives_its_logits(name, tmp_path):
    shutil.unpack_archive(Path(__file__).parents[2] / "released/imported.zip", tmp_path)
    model = AutoModelForCausalLM.from_pretrained(tmp_path / name)
    # Another instruction set may round an input the other way.
    assert error(logits(model)[-4:], load_file(tmp_path / "logits.safetensors")[name]) < 0.03
