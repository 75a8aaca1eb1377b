"""Guesses from the target's own earlier scores."""

import numpy as np
import pytest
import torch

import hf_ahsd
from hf_ahsd.engine.sequence import recycling
from hf_ahsd.engine.sequence.recycling import Recycler, ScoreTable
from hf_ahsd.executor.profile import Profile
from hf_ahsd.kernels.products import best_few, best_one
from hf_ahsd.kernels.timings.curves import Costs, PassCost
from tests import tiny

DRAFT = PassCost((1, 101), (0.05, 0.1))
WIDE = Profile(Costs(PassCost((1, 201), (1.0, 1.01)), DRAFT), 0, 0.75)
NARROW = Profile(Costs(PassCost((1, 2), (1.0, 1.9)), DRAFT), 0, 0.75)


@pytest.fixture
def model():
    """Its next token goes mostly by the last one, and it does not soon repeat itself."""
    model = tiny.build(vocab_size=200)
    with torch.no_grad():
        model.model.embed_tokens.weight *= 40
    return model


def passes(model, draft, profile, config=None, **arguments):
    # Not `no_repeat_ngram_size`, whose call for each node makes unlikely guesses too dear.
    arguments |= {"max_new_tokens": 40, "repetition_penalty": 1.3}
    inputs = tiny.batch([9], vocabulary=200)
    with tiny.passes_of(model) as log:
        output = tiny.ahsd(model, draft, inputs, 0, config, profile=profile, **arguments)
    assert torch.equal(output.sequences, model.generate(**inputs, **arguments))
    return [each.shape[1] for each in log[1:]]


@pytest.mark.parametrize("has_draft", [False, True])
def test_they_fill_a_wide_pass_and_save_passes(model, has_draft):
    draft = tiny.build(seed=1, vocab_size=200) if has_draft else None
    without, with_them = (passes(model, draft, WIDE, {"recycle": each}) for each in (False, True))
    assert max(with_them) == 1 + 64
    assert len(with_them) < 0.9 * len(without)


def test_they_stay_out_of_a_narrow_pass_and_under_a_cap(model):
    assert max(passes(model, None, NARROW)) <= 2
    assert max(passes(model, None, WIDE, prompt_lookup_num_tokens=5)) == 6
    assert max(passes(model, None, WIDE, {"lookup": False})) == 1


def test_a_budget_is_never_spent_on_them(model):
    inputs = tiny.batch([9], vocabulary=200)
    output = tiny.ahsd(model, None, inputs, 0.5, {"max_regret": 9}, profile=WIDE, max_new_tokens=60)
    assert output.ahsd_stats.accepted > 0
    assert torch.equal(output.sequences, model.generate(**inputs, max_new_tokens=60))


def test_the_table_lasts_as_long_as_the_archive_and_keeps_salts_apart(model):
    def second_pass(seed, **arguments):
        inputs = tiny.batch([3], seed, vocabulary=200)
        with tiny.passes_of(model) as log:
            model.generate(**inputs, max_new_tokens=30, **arguments)
        return log[1].tolist()

    with hf_ahsd.enable(model, profile=WIDE):
        fresh = second_pass(1)
        assert second_pass(1) == fresh
    with hf_ahsd.enable(model, profile=WIDE, prefix_cache="1MB") as handle:
        table = handle.shared.archive.scores
        second_pass(0, cache_salt="a")
        assert second_pass(1, cache_salt="a") != fresh
        assert second_pass(1, cache_salt="b") == fresh
        assert len(table) > 0
    assert len(table) == 0


def learn(recycler, context, tokens, probabilities=(0.6, 0.3)):
    recycler.learn([context], np.array([tokens]), np.array([probabilities]))


def test_the_table_is_bounded_and_keeps_what_is_written_again(monkeypatch):
    monkeypatch.setattr(recycling, "_ENTRIES_IN_A_GENERATION", 40)
    table = ScoreTable()
    writer, reader = Recycler(table, None, 9999), Recycler(table, None, 9999)
    for at in range(100, 600):
        learn(writer, (at, at, at), [at + 1, 0])
        learn(writer, (at, 6, 7), [8, 9])
    assert len(table) <= 2 * 44
    assert reader.guess((100, 100, 100), 0.01)[1] == []
    assert reader.guess((1, 2, 7), 0.01)[1][0][0] == 8


def test_a_longer_context_counts_for_more():
    recycler = Recycler(ScoreTable(), None, 99)
    learn(recycler, (1, 2, 3), [10, 11])
    learn(recycler, (7, 8, 3), [20, 21])
    assert [recycler.guess(each, 0.01)[1][0][0] for each in ((1, 2, 3), (9, 9, 3))] == [10, 20]


def test_no_guess_comes_from_nan_or_lies_outside_the_vocabulary():
    table = ScoreTable()
    learn(Recycler(table, None, 999), (1, 2, 3), [500, 11])
    learn(smaller := Recycler(table, None, 99), (1, 2, 3), [10, 11], [np.nan] * 2)
    learn(smaller, (1, 2, 3), [10, 99])
    assert smaller.guess((1, 2, 3), 0.01)[1] == []


@pytest.mark.parametrize("odd", [5.0, torch.nan, torch.inf])
def test_the_choice_is_torchs_at_ties_and_at_nan(odd):
    scores = torch.randn(3, 300).clamp(max=2)
    scores[1, [40, 7]], scores[2] = odd, -torch.inf
    for ranked in (None, best_few(scores, 8)):
        assert torch.equal(best_one(scores, ranked)[1], scores.argmax(-1))
    assert torch.equal(best_one(scores[:2], best_few(scores[:2], 8))[1], scores[:2].argmax(-1))
