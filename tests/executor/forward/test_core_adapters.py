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
