"""What the engine cannot drive goes to transformers, with one warning and nothing dropped."""

import copy
import warnings
from types import SimpleNamespace

import peft
import pytest
import torch

import hf_ahsd
from tests import families, tiny


def assert_falls_back(route, model, draft, cause, **arguments):
    """Returns whether the draft ran."""
    plain = model.generate(**arguments, max_new_tokens=10, return_dict_in_generate=True)
    before, ran = draft.generation_config.to_dict(), []
    draft.get_output_embeddings().register_forward_hook(lambda *_: ran.append(True))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        ours = route(
            model,
            **arguments,
            assistant_model=draft,
            max_new_tokens=10,
            return_dict_in_generate=True,
        )
    [warning] = [str(each.message) for each in caught if "AHSD" in str(each.message)]
    assert cause in warning
    assert cause in ours.ahsd_stats.fallback
    assert ours.keys() == plain.keys()
    assert torch.equal(ours.sequences, plain.sequences)
    assert draft.generation_config.to_dict() == before
    return bool(ran)


def is_single(inputs):
    return len(inputs["input_ids"]) == 1


@pytest.mark.parametrize("name", ["t5", "mamba2", "bloom", "gemma3"])
def test_the_draft_stays_where_stock_can_roll_back(route, name):
    model, draft = (copy.deepcopy(each) for each in families.pair(name))
    inputs = families.with_images(name, [6]) if name == "gemma3" else families.inputs(name, [6])
    cause = "output_hidden_states"
    assert assert_falls_back(route, model, draft, cause, **inputs, output_hidden_states=True)


def test_a_hybrid_cache_keeps_the_draft(route, model, draft):
    arguments = {"output_hidden_states": True, "cache_implementation": "hybrid"}
    assert assert_falls_back(route, model, draft, "hidden_states", **tiny.batch([6]), **arguments)


def test_the_cap_on_blocks_is_obeyed(route, model):
    arguments = {"assistant_model": tiny.sharpened(model, 30), "output_hidden_states": True}
    with tiny.passes_of(model) as passes, pytest.warns(UserWarning, match="assisted generation"):
        route(model, **tiny.batch([1]), **arguments, num_assistant_tokens=2, max_new_tokens=20)
    assert max(each.shape[1] for each in passes) == 3


def test_beams(route, model, draft, inputs):
    assert not assert_falls_back(route, model, draft, "num_beams", **inputs, num_beams=2)


@pytest.mark.parametrize("name", ["output_attentions", "output_hidden_states"])
def test_inner_outputs(route, draft, inputs, name):
    model = tiny.build(attention="eager")
    assert assert_falls_back(route, model, draft, name, **inputs, **{name: True}) == is_single(
        inputs
    )


def test_another_vocabulary_with_no_tokenizers(route, model, inputs):
    assert not assert_falls_back(
        route,
        model,
        tiny.build(vocab_size=2000),
        "pass `tokenizer` and `assistant_tokenizer`",
        **inputs,
    )


@pytest.mark.filterwarnings("ignore:Position ids")
def test_prompt_tuning(route, model, draft, inputs):
    tuned = peft.get_peft_model(
        model, peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    )
    assert not assert_falls_back(route, tuned.eval(), draft, "prompt tuning", **inputs)


def test_the_stream_of_a_fallback_ends_once(model, draft):
    streamer = tiny.Recorder()
    with pytest.warns(UserWarning, match="AHSD cannot"):
        hf_ahsd.generate(
            model, **tiny.batch([4]), output_hidden_states=True, streamer=streamer, max_new_tokens=3
        )
    assert (len(streamer.puts), streamer.ends) == (4, 1)


def test_a_generate_that_other_code_wrote_still_runs(model, draft):
    class Reversing(type(model)):
        def generate(self, input_ids, attention_mask, max_new_tokens):
            arguments = {"attention_mask": attention_mask, "max_new_tokens": max_new_tokens}
            return super().generate(input_ids, **arguments).flip(1)

    subclassed, stock, inputs = Reversing(model.config), model.generate, tiny.batch([4, 3])
    model.generate = patched = lambda **arguments: stock(**arguments).flip(1)
    for each in (subclassed, model):
        expected = each.generate(**inputs, max_new_tokens=4)
        with hf_ahsd.enable(each, draft), pytest.warns(UserWarning, match="`generate`"):
            assert torch.equal(each.generate(**inputs, max_new_tokens=4), expected)
    assert model.generate is patched


def test_sharded_weights_get_plain_decoding(route, model, draft, monkeypatch):
    group = SimpleNamespace(
        is_available=lambda: True, is_initialized=lambda: True, get_world_size=lambda: 2
    )
    monkeypatch.setattr("hf_ahsd.frontend.planning.plan.distributed", group)
    monkeypatch.setattr("hf_ahsd.frontend.planning.plan.is_fsdp_managed_module", lambda _: True)
    assert not assert_falls_back(route, model, draft, "sharded", **tiny.batch([4]))


@pytest.mark.parametrize("mark", [{"_tp_size": 2}, {"_device_mesh": "of pipeline stages"}])
@pytest.mark.parametrize("owner", ["model", "draft"])
def test_tensor_and_pipeline_parallelism_get_plain_decoding(route, model, draft, owner, mark):
    assert all(hasattr(model, name) for name in mark)
    vars(model if owner == "model" else draft).update(mark)
    assert not assert_falls_back(route, model, draft, "parallelism", **tiny.batch([4]))
