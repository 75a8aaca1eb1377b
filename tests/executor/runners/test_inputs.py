"""Prompts, masks and caches in the forms that people pass them."""

import copy

import pytest
import torch
from transformers import DynamicCache

import hf_ahsd
from tests import tiny


@pytest.mark.parametrize("lengths", [[1], [1, 1], [5, 1]])
@pytest.mark.parametrize("with_mask", [False, True])
@pytest.mark.parametrize(("pad", "end"), [(0, 0), (0, 7), (None, 7), (None, None)])
def test_short_prompts_and_special_tokens(model, draft, lengths, with_mask, pad, end):
    model.generation_config.pad_token_id = pad
    inputs = tiny.batch(lengths)
    if not with_mask:
        del inputs["attention_mask"]
    tiny.assert_equals_plain(model, draft, inputs, eos_token_id=end, max_new_tokens=15)


def test_no_prompt_starts_from_the_begin_token(model, draft):
    tiny.assert_equals_plain(model, draft, {}, bos_token_id=3, max_new_tokens=9)


@pytest.mark.parametrize("arguments", [{"cache_implementation": "static"}, {"use_cache": False}])
def test_cache_settings(model, draft, inputs, arguments):
    tiny.assert_equals_plain(model, draft, inputs, max_new_tokens=20, **arguments)


def next_turn(inputs, sequences):
    """The conversation so far, and a reply."""
    written = sequences[:, inputs["input_ids"].shape[1] :]
    reply = torch.tensor([[11, 12, 13]] * len(sequences))
    masks = [inputs["attention_mask"], torch.ones_like(written), torch.ones_like(reply)]
    return {"input_ids": torch.cat([sequences, reply], 1), "attention_mask": torch.cat(masks, 1)}


@pytest.mark.parametrize("name", ["cache", "past_key_values"])
@pytest.mark.parametrize("maker", ["ahsd", "plain"])
@pytest.mark.parametrize("ends_early", [False, True])
@pytest.mark.parametrize("kind", ["llama", "gemma3_text"])
def test_a_second_turn_equals_a_fresh_run(kind, inputs, ends_early, maker, name):
    model = tiny.build(kind)
    draft = tiny.noised(model)
    end = model.generate(**inputs, max_new_tokens=3)[0, -1].item() if ends_early else None
    first_turn = {"max_new_tokens": 10, "eos_token_id": end}
    if maker == "ahsd":
        first = tiny.ahsd(model, draft, inputs, **first_turn)
    else:
        first = model.generate(**inputs, **first_turn, return_dict_in_generate=True)
    cache = first["cache"]
    assert type(cache) is DynamicCache
    turn = next_turn(inputs, first.sequences)
    fresh = model.generate(**turn, max_new_tokens=10)
    by_plain = model.generate(**turn, max_new_tokens=10, cache=copy.deepcopy(cache))
    assert torch.equal(by_plain, fresh)

    given_to_draft = []
    draft.register_forward_pre_hook(
        lambda _, args, kwargs: given_to_draft.extend(kwargs.values()), with_kwargs=True
    )
    with tiny.passes_of(model) as passes:
        second = tiny.ahsd(
            model, draft, turn, max_new_tokens=10, num_assistant_tokens=2, **{name: cache}
        )
    assert torch.equal(second.sequences, fresh)
    assert passes[0].shape[1] < turn["input_ids"].shape[1]
    assert cache.get_seq_length() == fresh.shape[1] - 1
    assert given_to_draft
    assert not any(value is cache for value in given_to_draft)


def test_a_callers_cache_is_filled_as_plain_fills_it(model, draft, inputs):
    end = model.generate(**inputs, max_new_tokens=3)[0, -1].item()
    ours, plain = DynamicCache(), DynamicCache()
    arguments = {**inputs, "max_new_tokens": 90, "eos_token_id": end}
    hf_ahsd.generate(model, **arguments, assistant_model=draft, max_divergence=0, cache=ours)
    model.generate(**arguments, cache=plain)
    width = inputs["input_ids"].shape[1]
    for mine, theirs in zip(ours.layers, plain.layers, strict=True):
        torch.testing.assert_close(
            mine.keys[:, :, width:], theirs.keys[:, :, width:], atol=1e-4, rtol=1e-4
        )


def test_a_mask_with_gaps(model, draft):
    inputs = tiny.batch([9, 6])
    inputs["attention_mask"][:, 4:6] = 0
    tiny.assert_equals_plain(model, draft, inputs, max_new_tokens=12)


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
@pytest.mark.parametrize("kind", ["gpt2", "opt"])
@pytest.mark.parametrize("length", [24, 25])
def test_a_learned_position_table_is_filled_exactly(kind, attention, inputs, length):
    model = tiny.build(kind, attention=attention, max_position_embeddings=24)
    tiny.assert_equals_plain(model, tiny.noised(model, 0.05), inputs, max_length=length)


def test_a_row_that_ends_before_the_table_does_is_not_read_past_it():
    model, inputs = tiny.build("gpt2", max_position_embeddings=12), tiny.batch([8])
    end = model.generate(**inputs, max_new_tokens=4)[0, -1].item()
    longer_draft = tiny.build("gpt2", seed=1)
    config = {"adaptive_blocks": False}
    tiny.assert_equals_plain(
        model, longer_draft, inputs, config, max_new_tokens=50, eos_token_id=end
    )


def test_a_long_prompt_is_read_in_pieces_and_without_its_logits(draft):
    model, shapes = tiny.build(max_position_embeddings=4096), []
    inputs = tiny.batch([1500, 1490])
    plain = model.generate(**inputs, max_new_tokens=5)
    model.lm_head.register_forward_hook(lambda *call: shapes.append(call[2].shape[1]))
    with tiny.passes_of(model) as passes:
        assert torch.equal(tiny.ahsd(model, draft, inputs, max_new_tokens=5).sequences, plain)
    assert max(ids.numel() for ids in passes) < 600
    assert max(shapes) <= 33


def test_only_the_new_tokens_with_the_whole_mask(model, draft):
    text, caches = tiny.batch([14]), [DynamicCache(), DynamicCache()]
    for cache in caches:
        model(text["input_ids"][:, :5], cache=cache)
    turn = text | {"input_ids": text["input_ids"][:, 5:], "position_ids": torch.arange(5, 14)[None]}
    with pytest.warns(UserWarning, match="pass the whole text"):
        ours = tiny.ahsd(model, draft, turn, max_new_tokens=9, cache=caches[0]).sequences
    assert torch.equal(ours, model.generate(**turn, max_new_tokens=9, cache=caches[1]))
