"""Whether a draft is tried at all, given what passes cost."""

import copy
import dataclasses

import pytest
from transformers import MaxLengthCriteria

from hf_ahsd.engine.sequence.estimator import AcceptanceEstimator
from hf_ahsd.executor.profile import Profile
from hf_ahsd.kernels.timings.curves import Costs, PassCost
from tests import tiny


def stats_at_steep_costs(model, draft, draft_cost):
    steep = PassCost((1, 2, 4, 8, 16), (1.0, 1.7, 2.7, 3.6, 4.2))
    costs = Costs(steep, PassCost((1, 101), (draft_cost, 2 * draft_cost)))
    profile = Profile(costs, 0, AcceptanceEstimator().acceptance)
    return tiny.ahsd(model, draft, tiny.batch([6]), profile=profile, max_new_tokens=80).ahsd_stats


@pytest.mark.parametrize(("draft_cost", "pays"), [(0.07, True), (0.9, False)])
def test_easy_text_is_drafted_where_average_text_would_break_even(model, draft_cost, pays):
    stats = stats_at_steep_costs(model, copy.deepcopy(model), draft_cost)
    assert stats.new_tokens == 80
    assert (stats.draft_passes > 0) == pays
    assert (stats.tokens_per_target_pass > 1.5) == pays


@pytest.mark.parametrize(("acceptance", "rests"), [(0.7, False), (0.3, True)])
def test_a_middling_draft_keeps_working_where_a_poor_one_rests(
    model, acceptance, rests, monkeypatch
):
    monkeypatch.setattr(
        AcceptanceEstimator,
        "observe",
        lambda self, *_, **__: setattr(self, "acceptance", acceptance),
    )
    stats = stats_at_steep_costs(model, tiny.noised(model, 0.2), draft_cost=0.07)
    assert (stats.draft_passes < stats.target_passes / 2) == rests


def test_short_matches_that_keep_failing_lose_trust_and_long_ones_keep_it():
    trust, short, long = AcceptanceEstimator(), 0.32, 0.76
    for _ in range(8):
        trust.observe(short, False, is_guess=True)
    assert trust.acceptance_prob(short) < 0.12
    assert trust.acceptance_prob(long) > 0.7
    assert dataclasses.replace(trust).acceptance_prob(short) > 0.3  # rows share no records


@pytest.mark.parametrize("is_own_draft", [False, True])
def test_someone_who_tries_the_method_out_sees_it_draft(model, draft, is_own_draft):
    if is_own_draft:
        model = draft = tiny.build(hidden_size=256, intermediate_size=4096)
    stats = tiny.ahsd(model, draft, tiny.batch([6]), max_new_tokens=30, profile=None).ahsd_stats
    assert stats.tokens_per_target_pass > 2


def stats_after_a_long_prompt(prefill_cost, is_repetitive=False, **arguments):
    """The draft is never wrong, and reads the prompt in the time of `prefill_cost` passes."""
    model, length = tiny.build(vocab_size=4000, max_position_embeddings=4096), 300
    target, draft = tiny.PROFILE.costs.target, tiny.PROFILE.costs.draft
    draft = PassCost((1, 101, length), (*draft.milliseconds, prefill_cost))
    arguments = {"max_new_tokens": 200, "do_sample": True, "top_k": 0, "seed": 0} | arguments
    if is_repetitive:
        arguments["sequence_bias"] = [[[5], 100.0]]
    inputs, profile = tiny.batch([length], vocabulary=4000), Profile(Costs(target, draft), 0, 0.75)
    return tiny.ahsd(model, copy.deepcopy(model), inputs, profile=profile, **arguments).ahsd_stats


def test_a_draft_reads_a_cheap_prompt_at_once_and_a_dear_one_never():
    assert stats_after_a_long_prompt(prefill_cost=5).trace[0].origin == "accepted"
    stats = stats_after_a_long_prompt(prefill_cost=150)
    assert stats.draft_passes == 0
    assert "to read the prompt" in stats.draft_unused


def test_in_between_it_reads_the_prompt_only_once_lookup_has_failed():
    stats = stats_after_a_long_prompt(prefill_cost=40)
    assert stats.trace[0].origin == "decoded"
    assert stats.tokens_per_target_pass > 2
    stats = stats_after_a_long_prompt(prefill_cost=40, is_repetitive=True)
    assert stats.draft_passes == 0
    assert stats.tokens_per_target_pass > 2


def test_a_generous_limit_is_no_promise_of_a_long_answer():
    after_ten_tokens = [MaxLengthCriteria(310)]
    arguments = {"max_new_tokens": 3000, "stopping_criteria": after_ten_tokens}
    stats = stats_after_a_long_prompt(prefill_cost=150, **arguments)
    assert (stats.new_tokens, stats.draft_passes) == (10, 0)
