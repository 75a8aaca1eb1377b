"""Which models run natively, and that the others are never silently wrong."""

import copy
import warnings

import pytest
import torch
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

import hf_ahsd
from hf_ahsd.executor.model.info import TESTED_ARCHITECTURES
from tests import tiny

SMALL = {"intermediate_size": 48, "num_key_value_heads": 2}
DYNAMIC = {
    "rope_parameters": {"rope_type": "dynamic", "factor": 4.0},
    "max_position_embeddings": 16,
}
LONGROPE = {
    "original_max_position_embeddings": 16,
    "sliding_window": None,
    "rope_parameters": {
        "rope_type": "longrope",
        "short_factor": [1.0] * 4,
        "long_factor": [6.0] * 4,
        "original_max_position_embeddings": 16,
    },
}


def test_every_trusted_architecture_is_tested_here():
    assert {*tiny.ARCHITECTURES, "whisper"} == TESTED_ARCHITECTURES


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
@pytest.mark.parametrize("kind", tiny.ARCHITECTURES)
@pytest.mark.parametrize("lengths", [[7], [9, 1, 5]], ids=["one", "ragged"])
def test_native_architectures_equal_plain(kind, attention, lengths):
    model = tiny.build(kind, attention=attention)
    output = tiny.assert_equals_plain(
        model, tiny.noised(model), tiny.batch(lengths), max_new_tokens=40
    )
    stats = output.ahsd_stats
    assert stats.accepted > 0
    assert stats.corrected > 0


def test_gemma2_with_softcapping_equals_plain():
    model = tiny.build("gemma2", attention="eager", attn_logit_softcapping=2.0)
    tiny.assert_equals_plain(model, tiny.noised(model), tiny.batch([9, 3]), max_new_tokens=20)


@pytest.mark.parametrize(
    ("kind", "settings", "lengths"),
    [
        ("llama", DYNAMIC, [9, 2]),
        ("phi3", LONGROPE, [9, 2]),
        ("bert", {"intermediate_size": 48}, [7]),
        ("openai-gpt", {}, [7]),
        ("rwkv", {}, [7]),
    ],
)
def test_the_others_give_plain_output_and_one_warning(kind, settings, lengths):
    model = tiny.build(kind, attention="eager", **settings)
    draft, inputs = tiny.noised(model), tiny.batch(lengths)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        output = hf_ahsd.generate(model, **inputs, assistant_model=draft, max_new_tokens=24)
    assert sum("AHSD cannot" in str(warning.message) for warning in caught) == 1
    assert torch.equal(output, model.generate(**inputs, max_new_tokens=24))


@pytest.mark.parametrize("length", [3, 14, 16, 17, 20])
@pytest.mark.parametrize(("kind", "settings"), [("llama", DYNAMIC), ("phi3", LONGROPE)])
def test_one_row_crosses_a_switch_of_rope_exactly(kind, settings, length):
    model, inputs = tiny.build(kind, **settings), tiny.batch([length])
    draft, arguments = tiny.noised(model, 0.02), {"max_new_tokens": 24, "output_logits": True}
    plain = copy.deepcopy(model).generate(**inputs, **arguments, return_dict_in_generate=True)
    ours = tiny.ahsd(model, draft, inputs, **arguments)
    torch.testing.assert_close(ours.logits, plain.logits, atol=1e-3, rtol=1e-3)
    assert ours.ahsd_stats.accepted > 0 or (kind == "llama" and length > 3)


@pytest.mark.parametrize(("kind", "settings"), [("llama", DYNAMIC), ("phi3", LONGROPE)])
def test_position_dependent_rope_is_native_below_its_switch(kind, settings):
    model = tiny.build(kind, **settings)
    tiny.assert_equals_plain(model, tiny.noised(model), tiny.batch([4, 2]), max_length=15)


def test_another_attention_back_end_runs_as_a_chain(inputs):
    AttentionInterface.register("masked", sdpa_attention_forward)
    AttentionMaskInterface.register("masked", sdpa_mask)
    model = tiny.build(attention="masked")
    output = tiny.assert_equals_plain(model, tiny.noised(model), inputs, max_new_tokens=20)
    assert output.ahsd_stats.accepted > 0


def test_a_back_end_that_gets_no_mask_fails_the_trial():
    AttentionInterface.register("homemade", sdpa_attention_forward)
    model, inputs = tiny.build(attention="homemade"), tiny.batch([6])
    with pytest.warns(UserWarning, match="failed a trial"):
        output = hf_ahsd.generate(model, **inputs, max_new_tokens=8)
    assert torch.equal(output, model.generate(**inputs, max_new_tokens=8))


def test_the_probe_catches_a_model_that_ignores_its_positions():
    model = tiny.build("olmo2", **SMALL)

    def by_column(module, args, kwargs):
        return (args[0], torch.arange(args[0].shape[1])[None]), {}

    model.model.rotary_emb.register_forward_pre_hook(by_column, with_kwargs=True)
    with pytest.warns(UserWarning, match="logits change when it reads several tokens"):
        hf_ahsd.generate(model, **tiny.batch([6]), max_new_tokens=4)


def test_a_trial_under_dropout_is_not_held_against_the_model():
    model, inputs = tiny.build("olmo2", **SMALL, attention_dropout=0.5), tiny.batch([6])
    with pytest.warns(UserWarning, match=r"\.eval\(\)"):
        hf_ahsd.generate(model.train(), **inputs, max_new_tokens=4)
    tiny.assert_equals_plain(model.eval(), None, inputs, max_new_tokens=4)
