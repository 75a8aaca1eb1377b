"""`prediction=`: the text that a caller expects drafts for the answer."""

import random

import pytest
import torch

import hf_ahsd
from tests import tiny

LENGTH = 200


def edited(tokens, rng):
    """With a stretch replaced, one left out and one put in."""
    new = [rng.randrange(1, tiny.VOCABULARY) for _ in range(12)]
    return tokens[:40] + new[:3] + tokens[43:90] + tokens[97:150] + new[3:] + tokens[150:]


@pytest.mark.parametrize("has_draft", [False, True])
@pytest.mark.parametrize("lengths", [[6], [6, 6, 9]], ids=["alone", "beside others"])
def test_it_finds_its_place_after_edits_and_changes_no_token(model, has_draft, lengths):
    inputs, draft = tiny.batch(lengths), tiny.noised(model, 0.5) if has_draft else None
    arguments = {
        "max_new_tokens": LENGTH,
        "do_sample": True,
        "seed": 1,
        "config": {"lookup": False},
    }
    without = tiny.ahsd(model, draft, inputs, **arguments)
    prediction = edited(without.sequences[0, -LENGTH:].tolist(), random.Random(0))
    output = tiny.ahsd(model, draft, inputs, prediction=prediction, **arguments)
    assert torch.equal(output.sequences, without.sequences)
    ours, theirs = output.ahsd_stats.rows[0], without.ahsd_stats.rows[0]
    assert ours.target_passes < 32 < theirs.target_passes / 2
    assert ours.draft_passes <= theirs.draft_passes / 3
    assert LENGTH - 12 <= ours.predicted <= LENGTH - 8


def test_it_may_be_text_and_bad_ones_are_named(route):
    model, tokenizer = tiny.build(vocab_size=257), tiny.byte_tokenizer()
    arguments = {**tiny.batch([3]), "max_new_tokens": 9, "return_dict_in_generate": True}
    arguments["prefix_allowed_tokens_fn"] = lambda _, ids: tokenizer.encode(
        "abcdefghijk"[len(ids) - 3]
    )
    output = route(model, **arguments, prediction="abcdefg", tokenizer=tokenizer)
    assert output.ahsd_stats.predicted == 7
    for bad, message in (("a", "needs `tokenizer=`"), ([999], "outside"), (["a"], "one text")):
        with pytest.raises(ValueError, match=message):
            hf_ahsd.generate(model, **arguments, prediction=bad)
