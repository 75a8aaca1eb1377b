"""Whether a draft is tried at all, given what passes cost."""

import copy
import dataclasses

import pytest

from hf_ahsd.costs.curves import Costs, PassCost
from hf_ahsd.costs.profile import Profile
from hf_ahsd.sequence.estimator import AcceptanceEstimator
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
