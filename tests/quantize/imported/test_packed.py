"""Quantized safetensors folders, each against the dequantization of its own library."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM
from transformers.integrations.finegrained_fp8 import Fp8Dequantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import hf_ahsd
from hf_ahsd.executor.forward.selection import why_not_core
from hf_ahsd.quantize.layers import precision_of
from tests import families, tiny
from tests.commands import run
from tests.kernels.test_kernels import error
from tests.quantize.imported.gguf_files import build
from tests.quantize.imported.test_gguf import logits

pytestmark = pytest.mark.filterwarnings("ignore:.*times the size")


def save(folder, model, settings, pack):
    """Writes the folder packed, and beside it the floats that its weights stand for.

    `pack` gives a weight's tensors by the endings of their names, and those floats.
    """
    folders, packed = (folder / "packed", folder / "floats"), {}
    for each in folders:
        model.save_pretrained(each)
        tiny.byte_tokenizer().save_pretrained(each)
    floats = load_file(folders[1] / "model.safetensors")
    for name, weight in floats.items():
        is_linear = name.endswith(("proj.weight", "proj", "w1.weight", "w2.weight", "w3.weight"))
        if is_linear and (found := pack(weight)):
            stem = name.removesuffix(".weight")
            packed |= {stem + ending: each.contiguous() for ending, each in found[0].items()}
            floats[name] = found[1].float().contiguous()
        else:
            packed[name] = weight
    for each, tensors in zip(folders, (packed, floats), strict=True):
        save_file(tensors, each / "model.safetensors", {"format": "pt"})
    config = json.loads((path := folders[0] / "config.json").read_text())
    path.write_text(json.dumps(config | {"quantization_config": settings}))
    return folders


def assert_reads(folder, name, settings, pack, precision, tolerance=1e-6):
    packed, floats = save(folder, build(name), settings, pack)
    expected = AutoModelForCausalLM.from_pretrained(floats)
    found = hf_ahsd.load(packed, dtype="float32")[0].state_dict()
    assert all(error(found[key], each) <= tolerance for key, each in expected.state_dict().items())
    model, _ = hf_ahsd.load(packed)
    assert (precision_of(model), why_not_core(model)) == (precision, None)
    assert torch.tensor([*map(error, logits(model), logits(expected))]).median() < 0.06
    model.save_pretrained(folder / "saved")
    assert torch.equal(
        logits(AutoModelForCausalLM.from_pretrained(folder / "saved")), logits(model)
    )


def words(codes, bits=4):
    """The first number of each word is in its lowest bits."""
    shifted = codes.unflatten(-1, (-1, 32 // bits)).long() << torch.arange(0, 32, bits)
    return shifted.sum(-1).int()


def random_groups(weight, bits=4, size=32):
    outputs, inputs = weight.shape
    codes = torch.randint(2**bits, (inputs, outputs))
    zeros = torch.randint(2 ** (bits - 1) - 1, 2 ** (bits - 1) + 2, (-(-inputs // size), outputs))
    return codes, zeros, (0.3 * 2**-bits * (0.5 + torch.rand(zeros.shape))).half()


def awq(weight):
    (codes, zeros, scales), groups = random_groups(weight), torch.arange(weight.shape[1]) // 32
    numbers = (
        x.unflatten(1, (-1, 8))[..., [0, 2, 4, 6, 1, 3, 5, 7]].flatten(1) for x in (codes, zeros)
    )
    tensors = dict(zip((".qweight", ".qzeros"), map(words, numbers), strict=True))
    return tensors | {".scales": scales}, ((codes - zeros[groups]) * scales.float()[groups]).T


@pytest.mark.parametrize("name", ["llama", "qwen3moe", "llama:mixtral"])
def test_awq(name, tmp_path):
    settings = {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "gemm"}
    assert_reads(tmp_path, name, settings, awq, "block4")


@pytest.mark.parametrize(
    ("bits", "size", "is_shuffled", "layout", "precision"),
    [
        (4, 64, False, "gptq", "block4"),
        (4, 32, True, "gptq_v2", "reordered block4"),
        (2, 32, False, "gptq", "block4"),
        (4, 16, False, "gptq", "int8"),
        (8, 32, True, "gptq", "int8"),
    ],
)
def test_gptq(bits, size, is_shuffled, layout, precision, tmp_path):
    def pack(weight):
        (codes, zeros, scales), inputs = random_groups(weight, bits, size), weight.shape[1]
        generator = torch.Generator().manual_seed(0)  # layers with one input share their order
        places = (
            torch.randperm(inputs, generator=generator) if is_shuffled else torch.arange(inputs)
        )
        tensors = {
            ".qweight": words(codes.T, bits).T,
            ".scales": scales,
            ".g_idx": (groups := places // size).int(),
        }
        tensors[".qzeros"] = words(zeros - int(layout == "gptq"), bits)
        return tensors, ((codes - zeros[groups]) * scales.float()[groups]).T

    settings = {
        "quant_method": "gptq",
        "bits": bits,
        "group_size": size,
        "checkpoint_format": layout,
    }
    assert_reads(tmp_path, "qwen2moe", settings, pack, precision)


def test_mxfp4(tmp_path):
    def pack(weight):
        if weight.dim() < 3:
            return None
        experts, inputs, outputs = weight.shape
        blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        scales = torch.randint(119, 123, blocks.shape[:3], dtype=torch.uint8)
        return {"_blocks": blocks, "_scales": scales}, convert_moe_packed_tensors(blocks, scales)

    assert_reads(tmp_path, "gpt-oss", {"quant_method": "mxfp4"}, pack, "block4")


def fp8(weight, tile=(16, 32)):
    values = (weight * 100).to(torch.float8_e4m3fn)
    grid = (len(weight) // tile[0], weight.shape[1] // tile[1]) if tile else ()
    scales = 0.005 + 0.01 * torch.rand(grid)
    floats = Fp8Dequantize(None).convert({"weight": values, "weight_scale_inv": scales})["weight"]
    return {
        ".weight": values,
        ".weight_scale_inv": scales,
        ".activation_scale": torch.ones(()),
    }, floats


@pytest.mark.parametrize(("name", "tile"), [("qwen3moe", (16, 32)), ("mistral3", None)])
def test_fp8(name, tile, tmp_path):
    settings = {"quant_method": "fp8", "weight_block_size": tile}
    assert_reads(tmp_path, name, settings, lambda weight: fp8(weight, tile), "int8")


@pytest.mark.parametrize("name", ["mistral3", "qwen3_5"])
def test_a_multimodal_checkpoint_keeps_its_class_and_its_tower(name, tmp_path):
    original = families.build(name)
    packed, floats = save(
        tmp_path, original, {"quant_method": "fp8"}, lambda x: x.dim() == 2 and fp8(x, None)
    )
    inputs, expected = families.with_images(name, [6]), type(original).from_pretrained(floats)
    for folder in (packed, floats):
        model, _ = hf_ahsd.load(folder)
        assert type(model) is type(original)
        assert error(model(**inputs).logits, expected(**inputs).logits) < 0.1


@pytest.mark.parametrize(
    ("scheme", "layout", "precision"),
    [
        ("W4A16", "pack-quantized", "block4"),
        ("W4A16_ASYM", "pack-quantized", "block4"),
        ("W8A16", "pack-quantized", "int8"),
        ("W8A8", "int-quantized", "int8"),
        ("FP8", "float-quantized", "int8"),
        ("FP8_BLOCK", "float-quantized", "int8"),
        ("MXFP4A16", "mxfp4-pack-quantized", "block4"),
        ("NVFP4A16", "nvfp4-pack-quantized", "int8"),
    ],
)
def test_compressed_tensors(scheme, layout, precision, tmp_path):
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import preset_name_to_scheme
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    scheme, compressor = (
        preset_name_to_scheme(scheme, ["Linear"]),
        BaseCompressor.get_value_from_registry(layout),
    )
    rules = scheme.weights
    if rules.group_size == 128:
        rules.group_size = 32
    if rules.block_structure:
        rules.block_structure = [16, 32]

    def pack(weight):
        height, width = rules.block_structure or (1, rules.group_size or weight.shape[1])
        tiles = weight.unflatten(1, (-1, width)).unflatten(0, (-1, height))
        ends = (
            (tiles.amin((1, 3)), tiles.amax((1, 3)))
            if rules.strategy != "tensor"
            else weight.aminmax()
        )
        whole = generate_gparam(*weight.aminmax()) if "nvfp4" in layout else None
        scales, zeros = calculate_qparams(*ends, rules, whole)
        state = {"weight": weight, "weight_scale": scales, "weight_zero_point": zeros}
        state = compressor.compress(
            state | ({} if whole is None else {"weight_global_scale": whole}), scheme
        )
        return {f".{k}": v for k, v in state.items()}, compressor.decompress(state, scheme)[
            "weight"
        ]

    settings = {"quant_method": "compressed-tensors", "format": layout}
    settings["config_groups"] = {"group_0": scheme.model_dump(mode="json")}
    # The library decodes NVFP4 in bf16.
    assert_reads(tmp_path, "llama", settings, pack, precision, 5e-3 if "nvfp4" in layout else 1e-6)


@pytest.mark.parametrize("kind", ["nf4", "fp4", "int8"])
def test_bitsandbytes_can_be_converted(kind, tmp_path):
    from bitsandbytes import functional

    def pack(weight):
        if kind == "int8":
            values, peaks, _ = functional.int8_vectorwise_quant(weight.half())
            return {".weight": values, ".SCB": peaks}, functional.int8_vectorwise_dequant(
                values, peaks
            )
        values, state = functional.quantize_4bit(
            weight, quant_type=kind, compress_statistics=kind == "nf4"
        )
        tensors = {f".weight.{name}": each for name, each in state.as_dict(packed=True).items()}
        return tensors | {".weight": values}, functional.dequantize_4bit(values, state)

    precision = "int8" if kind == "int8" else "block4"
    assert_reads(tmp_path, "llama", {"quant_method": "bitsandbytes"}, pack, precision, 1e-4)
    if kind == "nf4":
        assert run("quantize", f"--model={tmp_path}/packed", f"--output={tmp_path}/int8") == 0
        converted, floats = (hf_ahsd.load(tmp_path / each)[0] for each in ("int8", "floats"))
        assert (precision_of(converted), error(logits(converted), logits(floats)) < 0.06) == (
            "int8",
            True,
        )


UP = "model.layers.1.mlp.up_proj"


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda x: x.pop(f"{UP}.qzeros"), f"lacks {UP}.qzeros"),
        (lambda x: x.update({"model.layers.1.mlp.act.scales": torch.ones(2)}), "uses .*act.scales"),
        (lambda x: x.update({f"{UP}.qweight": x[f"{UP}.qweight"][:9]}), f"{UP}.qweight"),
        (lambda x: x[f"{UP}.scales"].fill_(torch.nan), f"{UP}.qweight holds NaN"),
        (
            lambda x: x.update({"model.embed_tokens.weight": torch.ones(258, 64).char()}),
            "I8, with no",
        ),
    ],
)
def test_a_folder_that_is_not_whole_names_the_tensor(change, cause, tmp_path):
    packed, _ = save(tmp_path, build("llama"), {"quant_method": "awq"}, awq)
    change(tensors := {k: v.clone() for k, v in load_file(packed / "model.safetensors").items()})
    save_file(tensors, packed / "model.safetensors")
    with pytest.raises(ValueError, match=cause):
        hf_ahsd.load(packed)


def test_precision_and_the_other_arguments(tmp_path):
    packed, floats = save(tmp_path, build("llama"), {"quant_method": "awq"}, awq)
    for folder, precision in ((floats, None), (floats, "int8"), (packed, "int8")):
        assert precision_of(hf_ahsd.load(folder, precision)[0]) == precision
    with pytest.raises(ValueError, match="'int8', 'int4' or None"):
        hf_ahsd.load(packed, "int3")
    with pytest.raises(TypeError, match="subfolder"):
        hf_ahsd.load(packed, subfolder="x")
    with pytest.raises(ValueError, match="for CPU models"):
        hf_ahsd.load(packed, "int8", device_map="cuda:0")
    (file := packed / "model.safetensors").write_bytes(file.read_bytes()[:-9])
    with pytest.raises(ValueError, match="damaged or cut off"):
        hf_ahsd.load(packed)


def test_an_accelerator_leaves_the_format_to_transformers(tmp_path, monkeypatch):
    packed, _ = save(tmp_path, build("llama"), {"quant_method": "awq"}, awq)
    monkeypatch.setattr("hf_ahsd.quantize.loading.load_model", lambda *_, **given: given)
    assert hf_ahsd.load(packed, device_map="cuda:0")[0]["device_map"] == "cuda:0"
