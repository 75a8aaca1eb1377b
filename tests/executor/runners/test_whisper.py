"""Whisper, through its own `generate`."""

import copy

import pytest
import torch
from transformers import WhisperForCausalLM

import hf_ahsd
from tests import families, tiny

FIRST_TIMESTAMP = 38


@pytest.fixture(scope="module")
def pair():
    model = families.build("whisper", max_target_positions=64)
    vars(model.generation_config).update(
        no_timestamps_token_id=FIRST_TIMESTAMP - 1,
        eos_token_id=FIRST_TIMESTAMP - 4,
        prev_sot_token_id=FIRST_TIMESTAMP - 3,
        begin_suppress_tokens=list(range(3, 20)),
        is_multilingual=False,
        max_length=20,
        _from_model_config=False,
    )
    return model, tiny.noised(model, 0.03)


def audio(rows, frames=20):
    generator = torch.Generator().manual_seed(0)
    features = torch.randn(rows, 8, frames, generator=generator)
    return {
        "input_features": features,
        "attention_mask": torch.ones(rows, frames, dtype=torch.long),
    }


def decoder_of(model):
    alone = WhisperForCausalLM(copy.deepcopy(model.config)).eval()
    alone.load_state_dict(model.state_dict(), strict=False)
    return alone


@pytest.mark.parametrize("rows", [1, 3])
@pytest.mark.parametrize("decoder_only", [False, True])
def test_output_objects_equal_plains_and_carry_statistics(route, pair, rows, decoder_only):
    model, draft = pair
    draft = decoder_of(draft) if decoder_only else draft
    arguments = audio(rows) | {"return_dict_in_generate": True, "output_scores": True}
    arguments["force_unique_generate_call"] = True
    before = draft.generation_config.to_dict()
    ours = route(model, **arguments, assistant_model=draft, max_divergence=0)
    plain = model.generate(**arguments)
    assert torch.equal(ours.sequences, plain.sequences)
    torch.testing.assert_close(ours.scores, plain.scores, atol=1e-3, rtol=1e-3)
    assert ours.ahsd_stats.accepted > ours.ahsd_stats.corrected
    assert draft.generation_config.to_dict() == before


@pytest.mark.slow
@pytest.mark.parametrize("conditioned", [False, True])
def test_long_audio_with_timestamps(route, pair, conditioned):
    model, draft = pair
    arguments = audio(2, 70) | {"return_timestamps": True, "condition_on_prev_tokens": conditioned}
    ours = route(model, **arguments, assistant_model=draft, max_divergence=0)
    assert torch.equal(ours, model.generate(**arguments))


def test_segments_carry_the_statistics_of_every_stretch(pair):
    model, draft = pair
    arguments = {"return_timestamps": True, "return_segments": True, "assistant_model": draft}
    output = hf_ahsd.generate(model, audio(1, 70)["input_features"], **arguments)
    assert output.keys() == {"sequences", "segments"}
    assert len(output.ahsd_stats.rows) >= 4


def test_rows_keep_their_own_accepted_lengths(pair):
    arguments = {"force_unique_generate_call": True, "max_length": 40, "min_new_tokens": 38}
    output = tiny.ahsd(pair[0], tiny.noised(pair[0], 0.1), audio(4), **arguments)
    assert len({row.target_passes for row in output.ahsd_stats.rows}) > 1


def test_a_draft_that_cannot_fit_is_named(pair):
    narrow, deaf = (
        families.build("whisper", **each) for each in ({"d_model": 16}, {"num_mel_bins": 4})
    )
    with pytest.raises(ValueError, match="its width is 16, and the encoder's is 32"):
        hf_ahsd.generate(pair[0], **audio(1), assistant_model=decoder_of(narrow))
    with pytest.raises(ValueError, match="8 mel bins and the draft 4"):
        hf_ahsd.generate(pair[0], **audio(1), assistant_model=deaf)


@pytest.mark.parametrize(("precision", "least"), [("stock", 1), ("native", 1), ("int8", 0.7)])
def test_a_draft_agrees_with_its_target_in_each_precision(pair, precision, least):
    model = tiny.noised(pair[0], 0.0)
    for name, weight in model.named_parameters():
        if "norm" in name or "bias" in name:  # which start as ones and zeros
            weight.data += 0.2 * torch.randn_like(weight)
    config = {"draft_precision": precision}
    output = tiny.ahsd(
        model, model, audio(3), 0, config, force_unique_generate_call=True, min_new_tokens=15
    )
    assert output.ahsd_stats.acceptance_rate >= least


@pytest.mark.parametrize("in_config", [False, True])
@pytest.mark.parametrize("suppressed", [[], list(range(3, 33))])
def test_the_calls_own_begin_suppress_tokens_hold(route, pair, suppressed, in_config):
    model, draft = pair
    setting = {"begin_suppress_tokens": suppressed, "output_scores": True}
    setting["return_dict_in_generate"] = True
    if in_config:
        config = copy.deepcopy(model.generation_config)
        config.update(**setting)
        setting = {"generation_config": config}
    arguments = audio(1) | setting | {"force_unique_generate_call": True}
    ours = route(model, **arguments, assistant_model=draft, max_divergence=0)
    plain = model.generate(**arguments)
    torch.testing.assert_close(ours.scores, plain.scores, atol=1e-3, rtol=1e-3)
