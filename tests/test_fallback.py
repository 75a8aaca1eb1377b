"""What the engine cannot drive goes to transformers, with one warning and nothing dropped."""

import warnings
from types import SimpleNamespace

import peft
import pytest
import torch
from transformers import (
    AutoModelForSeq2SeqLM,
    CLIPVisionConfig,
    LlavaConfig,
    LlavaForConditionalGeneration,
    T5Config,
)

import hf_ahsd
from tests import tiny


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


def test_an_encoder_decoder_keeps_the_draft_where_stock_can(route, inputs):
    config = T5Config(
        vocab_size=48,
        d_model=16,
        d_kv=4,
        d_ff=16,
        num_layers=1,
        num_heads=2,
        decoder_start_token_id=0,
    )
    model, draft = (AutoModelForSeq2SeqLM.from_config(config).eval() for _ in range(2))
    assert assert_falls_back(route, model, draft, "encoder-decoder", **inputs) == is_single(inputs)


def test_images_reach_the_model(route, draft, inputs):
    vision = CLIPVisionConfig(
        hidden_size=8,
        intermediate_size=8,
        num_hidden_layers=2,
        num_attention_heads=2,
        image_size=4,
        patch_size=4,
    )
    config = LlavaConfig(
        vision_config=vision, text_config=tiny.build().config, image_token_id=47, image_seq_length=1
    )
    model = LlavaForConditionalGeneration(config).eval()
    ids = inputs["input_ids"].clamp(max=46)
    ids[:, -2] = 47
    images = torch.randn(len(ids), 3, 4, 4)
    assert not assert_falls_back(
        route, model, draft, "model", **inputs | {"input_ids": ids}, pixel_values=images
    )


def test_beams(route, model, draft, inputs):
    assert not assert_falls_back(route, model, draft, "num_beams", **inputs, num_beams=2)


@pytest.mark.parametrize("name", ["output_attentions", "output_hidden_states"])
def test_inner_outputs(route, draft, inputs, name):
    model = tiny.build(attention="eager")
    assert assert_falls_back(route, model, draft, name, **inputs, **{name: True}) == is_single(
        inputs
    )


def test_embeddings_as_input(route, model, draft, inputs):
    embedded = model.get_input_embeddings()(inputs.pop("input_ids"))
    assert_falls_back(route, model, draft, "inputs_embeds", **inputs, inputs_embeds=embedded)


def test_token_types(route, inputs):
    model = tiny.build("gpt2")
    types = torch.ones_like(inputs["input_ids"])
    assert_falls_back(
        route, model, tiny.noised(model), "token_type_ids", **inputs, token_type_ids=types
    )


def test_shifted_positions(route, model, draft):
    inputs = tiny.batch([5]) | {"position_ids": torch.tensor([[0, 1, 7, 8, 9]])}
    assert_falls_back(route, model, draft, "position_ids", **inputs)


def test_right_padding(route, model, draft):
    inputs = {name: value.flip(1) for name, value in tiny.batch([5, 2]).items()}
    assert_falls_back(route, model, draft, "padded on the right", **inputs)


def test_another_vocabulary_with_no_tokenizers(route, model, inputs):
    assert not assert_falls_back(
        route, model, tiny.build(vocab_size=2000), "different tokenizer", **inputs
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
            model, **tiny.batch([4]), guidance_scale=2.0, streamer=streamer, max_new_tokens=3
        )
    assert (len(streamer.puts), streamer.ends) == (4, 1)


def test_a_generate_that_other_code_wrote_still_runs(model, draft):
    class Reversing(type(model)):
        def generate(self, **arguments):
            return super().generate(**arguments).flip(1)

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
    monkeypatch.setattr("hf_ahsd.integration.support.distributed", group)
    monkeypatch.setattr("hf_ahsd.integration.support.is_fsdp_managed_module", lambda _: True)
    assert not assert_falls_back(route, model, draft, "sharded", **tiny.batch([4]))
