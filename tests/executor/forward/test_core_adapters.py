"""LoRA adapters run on the core, unmerged, and follow every switch that PEFT has."""

import contextlib

import peft
import pytest
import torch

import hf_ahsd
from hf_ahsd.executor.forward.selection import why_not_core
from hf_ahsd.kernels.library import runnable_builds
from tests import tiny
from tests.executor.forward.test_core_forward import PRECISIONS, build, errors_on_a_tree


def lora(**options):
    options = {"r": 5, "target_modules": "all-linear", "init_lora_weights": False} | options
    return peft.LoraConfig(**options)


def adapted(model, **options):
    torch.manual_seed(0)
    return peft.get_peft_model(model, lora(**options)).eval()


def assert_equals_plain_on_the_core(model):
    output = tiny.assert_equals_plain(model, None, tiny.batch([9, 4]), max_new_tokens=12)
    assert output.ahsd_stats.core_forward
    return tuple(output.sequences[0].tolist())


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize(("name", "rank"), [("llama", 5), ("phi3", 19), ("qwen3_5_text", 16)])
def test_it_does_pefts_arithmetic(name, rank, precision, monkeypatch):
    model = adapted(build(name, precision), r=rank, use_rslora=True).get_base_model()
    assert why_not_core(model) is None
    for build_name in runnable_builds():
        monkeypatch.setenv("HF_AHSD_ISA", build_name)
        assert errors_on_a_tree(model).median() < PRECISIONS[precision]


def test_it_follows_the_switches():
    model = adapted(build("llama"), lora_dropout=0.5, lora_bias=True)
    model.add_adapter("other", lora(r=2, target_modules=["v_proj", "down_proj"]))
    answers = {assert_equals_plain_on_the_core(model.eval())}
    for active in ("other", ["default", "other"]):
        model.base_model.set_adapter(active)
        answers.add(both := assert_equals_plain_on_the_core(model))
    with model.disable_adapter():
        answers.add(assert_equals_plain_on_the_core(model))
    model.merge_adapter()
    assert assert_equals_plain_on_the_core(model) == both
    assert len(answers) == 4


def test_an_adapter_that_trains_between_calls_is_never_stale():
    model, inputs = adapted(build("qwen3_5_text")), tiny.batch([9]) | {"max_new_tokens": 12}
    changed = [
        each for name, each in model.named_parameters() if "lora_B" in name or "conv" in name
    ]
    answers = {True: [], False: []}
    for is_ours in answers:
        with hf_ahsd.enable(model) if is_ours else contextlib.nullcontext():
            for weight in [*changed[:2], *changed[:2]]:
                weight.data.neg_()
                answers[is_ours].append(model.generate(**inputs).tolist())
    assert answers[True] == answers[False]
    assert answers[True][0] != answers[True][1] != answers[True][2]


@pytest.mark.parametrize(
    ("options", "cause"),
    [({"use_dora": True}, "Dora"), ({"target_modules": ["embed_tokens"]}, "layer.Embedding")],
)
def test_other_adapters_run_on_the_models_own_forward(options, cause):
    model = adapted(build("qwen3"), **options)
    stats = tiny.assert_equals_plain(model, None, tiny.batch([9]), max_new_tokens=8).ahsd_stats
    assert cause in stats.core_unused


def with_three_adapters(precision):
    model = adapted(build("llama", precision))
    model.add_adapter("small", lora(r=2, target_modules=["v_proj", "down_proj"]))
    model.add_adapter("large", lora(r=19))
    return model.eval()


NAMES = ["large", "__base__", "default", "small", "large"]


def test_rows_with_their_own_adapters_share_passes_on_the_core():
    model, inputs = with_three_adapters("float32"), tiny.batch([90, 4, 9, 30, 7])
    output = tiny.assert_equals_plain(model, None, inputs, adapter_names=NAMES, max_new_tokens=12)
    assert output.ahsd_stats.core_forward and output.ahsd_stats.target_passes < 20
    answers = hf_ahsd.generate_batch(
        model, tiny.unpadded(inputs), adapter_names=NAMES, batch_size=3, max_new_tokens=12
    )
    assert [each.tokens for each in answers] == output.sequences[:, -12:].tolist()


@pytest.mark.parametrize("precision", ["bfloat16", "int8"])
def test_each_row_gets_the_bits_that_its_adapter_gives_alone(precision):
    model, inputs = with_three_adapters(precision), tiny.batch([40] * len(NAMES))
    inputs["input_ids"][:] = inputs["input_ids"][0]  # which rows of one adapter would share
    arguments = {"max_new_tokens": 6, "output_logits": True}
    together = torch.stack(tiny.ahsd(model, None, inputs, adapter_names=NAMES, **arguments).logits)
    one = {name: value[:1] for name, value in inputs.items()}
    for row, name in enumerate(NAMES):
        with model.disable_adapter() if name == "__base__" else contextlib.nullcontext():
            model.set_adapter(name.replace("__base__", "default"))
            alone = torch.stack(tiny.ahsd(model, None, one, **arguments).logits)
        assert torch.equal(together[:, row], alone[:, 0])


@pytest.mark.parametrize("has_core", [True, False])
def test_adapters_share_no_prefixes(has_core, tmp_path, request):
    if not has_core:
        request.getfixturevalue("without_core")
    model, inputs = with_three_adapters("float32"), tiny.batch([40]) | {"max_new_tokens": 8}
    expected = [model.generate(**inputs, adapter_names=[name]).tolist() for name in NAMES]
    with hf_ahsd.enable(model, prefix_cache="10MB", prefix_cache_dir=tmp_path) as handle:
        assert [
            model.generate(**inputs, adapter_names=[name]).tolist() for name in NAMES
        ] == expected
        assert handle.last_stats.prompt_tokens == (1 if has_core else 40)


def test_an_adapter_that_the_core_cannot_switch_is_left_to_peft():
    model = with_three_adapters("float32")
    model.add_adapter("biased", lora(lora_bias=True))
    inputs, names = tiny.batch([9, 4]), ["biased", "small"]
    output = tiny.assert_equals_plain(
        model.eval(), None, inputs, adapter_names=names, max_new_tokens=6
    )
    assert not output.ahsd_stats.core_forward
    with pytest.raises(ValueError, match="non-existing adapter"):
        tiny.ahsd(model, None, inputs, adapter_names=["small", "typo"], max_new_tokens=2)
