"""Generation while a model is being trained."""

import re
import warnings
from pathlib import Path

import peft
import pytest
import torch

from hf_ahsd.frontend.call import Call
from tests import tiny


@pytest.mark.parametrize("kind", ["llama", "phi3", "mixtral"])
def test_training_mode_alone_keeps_the_core(kind):
    model = tiny.build(kind).train()
    model.enable_input_require_grads()
    stats = tiny.assert_equals_plain(model, None, tiny.batch([9]), max_new_tokens=8).ahsd_stats
    assert stats.core_forward


@pytest.mark.parametrize(
    ("kind", "setting"),
    [("llama", "attention_dropout"), ("phi3", "resid_pdrop"), ("mixtral", "router_jitter_noise")],
)
@pytest.mark.filterwarnings("ignore:AHSD cannot")
def test_dropout_loses_the_core_and_that_is_said_once(kind, setting):
    model, inputs = tiny.build(kind, **{setting: 0.1}), tiny.batch([9])
    assert tiny.ahsd(model, None, inputs, max_new_tokens=3).ahsd_stats.core_forward
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        calls = [tiny.ahsd(model.train(), None, inputs, max_new_tokens=3) for _ in range(2)]
    assert not any(each.ahsd_stats.core_forward for each in calls)
    [message] = [str(each.message) for each in said if "CPU core" in str(each.message)]
    assert re.search(r"(dropout|jitter).* training mode .*`\.eval\(\)`", message)


def test_a_patch_inside_a_trainers_wrapper_is_still_seen(model):
    from trl.trainer.utils import add_fused_lm_head

    own = model.forward
    model.forward = lambda *positional, **named: own(*positional, **named)
    add_fused_lm_head(model)
    with pytest.warns(UserWarning, match="patched forward"):
        assert not tiny.ahsd(model, None, tiny.batch([9]), max_new_tokens=3).ahsd_stats.core_forward


@pytest.mark.slow
@pytest.mark.parametrize("has_lora", [False, True])
def test_the_manuals_recipe_rolls_out_on_the_core_with_the_current_weights(
    has_lora, saved_pair, tmp_path, monkeypatch
):
    manual = (Path(__file__).parents[2] / "docs/tasks.md").read_text()
    [code] = [each for each in re.findall(r"```py\n(.*?)```", manual, re.S) if "GRPO" in each]
    code = code.replace("HuggingFaceTB/SmolLM2-360M-Instruct", saved_pair[1])
    code = code.replace("max_completion_length=64", "max_completion_length=8, learning_rate=0.05")
    code = code.replace("-len(", "-sum(map(ord, ").replace('["content"]) for', '["content"])) for')
    if has_lora:
        code = code.replace("args=args", "args=args, peft_config=lora")
    calls, run = [], Call.decode

    def decode(call, plan, seeds=()):
        output, stats = run(call, plan, seeds)
        prompt, model = plan.prompt.input_ids[:1], plan.model
        greedy = {"max_new_tokens": 1, "do_sample": False, "output_logits": True}
        with monkeypatch.context() as undone:
            undone.setattr(type(call), "decode", run)
            ours = model.generate(prompt, **greedy, return_dict_in_generate=True).logits[0][0]
        calls.append(
            (stats, prompt.shape[1], ours, type(model).forward(model, prompt).logits[0, -1])
        )
        return output, stats

    monkeypatch.setattr(Call, "decode", decode)
    monkeypatch.chdir(tmp_path)
    exec(code, {"lora": peft.LoraConfig(target_modules="all-linear")})
    assert len(calls) == 2
    for stats, length, ours, own in calls:
        assert stats.core_forward and len(stats.rows) == 8 and stats.prompt_tokens == length
        assert torch.allclose(ours, own, atol=1e-3)
    assert not torch.allclose(calls[0][2], calls[1][2], atol=1e-2)
