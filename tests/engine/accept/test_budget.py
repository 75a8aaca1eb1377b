"""Bypass, relaxing, the feedback threshold, and the bound that holds them."""

import itertools
import random
from collections import Counter

import pytest
import torch

from hf_ahsd import AHSDConfig
from hf_ahsd.engine.accept.gate import ConfidenceGate, Gatekeeper
from hf_ahsd.engine.sequence.budget import Budget, Loss
from hf_ahsd.engine.sequence.estimator import AcceptanceEstimator
from hf_ahsd.engine.sequence.proposal import Proposal
from hf_ahsd.engine.sequence.row import Row
from hf_ahsd.executor.tree import ROOT
from hf_ahsd.stats import TokenTrace
from tests import tiny

DRAFTS = {
    "close": lambda model: tiny.sharpened(tiny.noised(model, 0.05), 5),
    "overconfident": lambda model: tiny.sharpened(tiny.noised(model, 0.3), 100),
    "confident and wrong": lambda model: tiny.sharpened(model, -1000),
}


@pytest.mark.parametrize("threshold", [None, 0.0], ids=["feedback", "fixed open"])
@pytest.mark.parametrize("allowance", [0, 2])
@pytest.mark.parametrize("budget", [0.02, 0.3])
@pytest.mark.parametrize("quality", DRAFTS)
def test_each_row_keeps_its_bound_at_every_prefix(
    model, inputs, quality, budget, allowance, threshold
):
    config = {"allowance": allowance, "fixed_threshold": threshold}
    output = tiny.ahsd(model, DRAFTS[quality](model), inputs, budget, config, max_new_tokens=60)
    rows = output.sequences[:, -60:].tolist()
    for prompt, tokens, stats in zip(
        tiny.unpadded(inputs), rows, output.ahsd_stats.rows, strict=True
    ):
        regrets = tiny.recount(model, prompt, tokens)
        spent = list(itertools.accumulate(regret > 1e-4 for regret in regrets))
        assert all(total <= budget * n + allowance for n, total in enumerate(spent, 1))
        assert stats.diverged == spent[-1]
        assert stats.regret == pytest.approx(sum(regrets), abs=1e-2)
        assert all(token.audited for token in stats.trace)
        for n, token in enumerate(stats.trace, 1):
            if token.origin == "relaxed":  # only bypass may borrow
                assert spent[n - 1] <= budget * n


def test_unaudited_tokens_reserve_budget(model):
    events, streamer = [], tiny.Recorder()
    streamer.put = lambda _: events.append("put")
    draft = tiny.sharpened(model, 1000)
    with tiny.passes_of(model, events):
        tiny.ahsd(
            model,
            draft,
            tiny.batch([5]),
            0.02,
            {"fixed_threshold": 0.0},
            streamer=streamer,
            max_new_tokens=30,
        )
    before_the_first_pass = list(itertools.takewhile(lambda event: isinstance(event, str), events))
    assert len(before_the_first_pass) == 1 + 2  # the prompt, and the allowance


def test_bypassed_tokens_are_streamed_before_the_target_reads_them(model):
    draft, streamer = tiny.sharpened(model, 1000), tiny.Recorder()
    furthest_read, read_when_streamed = [-1], []
    model.register_forward_pre_hook(
        lambda _, args, kwargs: furthest_read.append(int(kwargs["position_ids"].max())),
        with_kwargs=True,
    )
    streamer.put = lambda _: read_when_streamed.append(max(furthest_read))
    output = tiny.ahsd(
        model,
        draft,
        tiny.batch([5]),
        0.1,
        streamer=streamer,
        max_new_tokens=80,
        num_assistant_tokens=6,
    )
    assert output.ahsd_stats.bypassed > 20
    for at, (token, read) in enumerate(
        zip(output.ahsd_stats.trace, read_when_streamed[1:], strict=True)
    ):
        # A token is judged by the logits of the position before it.
        assert (read < 5 + at - 1) == (token.origin == "bypassed")


def test_the_threshold_rises_when_the_draft_turns_bad_and_falls_again(model):
    draft = tiny.sharpened(model, 6)

    def turn_bad(module, args, kwargs, output):
        positions = kwargs["position_ids"][:, -output.logits.shape[1] :, None]
        output.logits = torch.where(
            (positions >= 80) & (positions < 110), -output.logits, output.logits
        )

    draft.register_forward_hook(turn_bad, with_kwargs=True)
    output = tiny.ahsd(
        model,
        draft,
        tiny.batch([1]),
        0.1,
        {"relax": False, "max_regret": 10},
        max_new_tokens=300,
        num_assistant_tokens=4,
    )
    trace = output.ahsd_stats.trace
    before, during, after = (trace[at].threshold for at in (75, 105, 295))
    assert before < 0.98
    assert during == 1
    assert after < 0.98
    assert not any(token.origin == "bypassed" for token in trace[100:110])
    assert any(token.origin == "bypassed" for token in trace[250:])


@pytest.mark.slow
@pytest.mark.parametrize(("budget", "do_sample"), [(0.02, False), (0.1, True)])
@pytest.mark.parametrize("quality", DRAFTS)
def test_many_short_rows_pool_under_the_budget(model, quality, budget, do_sample):
    inputs = tiny.batch([5] * 60)
    config = {"adaptive_blocks": False}
    arguments = {"max_new_tokens": 25, "num_assistant_tokens": 4, "do_sample": do_sample}
    stats = tiny.ahsd(model, DRAFTS[quality](model), inputs, budget, config, **arguments).ahsd_stats
    assert stats.divergence <= budget


def test_a_budget_is_used_and_buys_longer_passes(model):
    draft, inputs = tiny.noised(model, 0.2), tiny.batch([6])
    exact, lossy = (
        tiny.ahsd(model, draft, inputs, budget, max_new_tokens=300).ahsd_stats
        for budget in (0, 0.1)
    )
    assert exact.bypassed == exact.relaxed == exact.diverged == 0
    assert 0 < lossy.divergence <= 0.1
    assert lossy.tokens_per_target_pass > exact.tokens_per_target_pass


@pytest.mark.parametrize(("switch", "count"), [("bypass", "bypassed"), ("relax", "relaxed")])
def test_each_way_to_spend_has_a_switch(model, switch, count):
    draft = tiny.sharpened(tiny.noised(model, 0.15), 2)
    on, off = (
        tiny.ahsd(
            model, draft, tiny.batch([6]), 0.2, {switch: value}, max_new_tokens=150
        ).ahsd_stats
        for value in (True, False)
    )
    assert getattr(on, count) > 0
    assert getattr(off, count) == 0


def test_a_near_tie_needs_credit_and_a_target_that_has_been_in_doubt():
    prose, maths = (Budget(AHSDConfig(max_divergence="balanced")) for _ in range(2))
    for _ in range(100):
        prose.observe(0.5)
        maths.observe(0.15)
    regrets = (0, 0.1, 0.8, 3)
    assert [prose.keeps(each, 100, Loss()) for each in regrets] == [True, True, True, False]
    assert [maths.keeps(each, 100, Loss()) for each in regrets] == [True, True, False, False]
    assert maths.risk(100) < prose.risk(100) / 4
    assert not any(prose.keeps(0.8, 100, planned) for planned in (Loss(14.5, 0), Loss(0, 6.5)))


def test_the_planner_expects_near_ties(model):
    """So it drafts further ahead of each pass than in exact mode."""
    exact, lossy = (
        tiny.ahsd(
            model,
            tiny.noised(model, 0.3),
            tiny.batch([6]),
            budget,
            {"bypass": False},
            max_new_tokens=150,
        ).ahsd_stats
        for budget in (0, 1)
    )
    assert lossy.draft_passes / lossy.target_passes > 1.2 * exact.draft_passes / exact.target_passes


@pytest.mark.parametrize("do_sample", [False, True])
def test_balanced_is_a_budget_on_every_route(route, model, do_sample):
    arguments = {"assistant_model": tiny.noised(model, 0.2), "profile": tiny.PROFILE, "seed": 1}
    arguments |= {"max_new_tokens": 99, "return_dict_in_generate": True, "do_sample": do_sample}
    # The two texts differ, and lookup would gain more on whichever repeats itself more.
    arguments["ahsd_config"] = {"lookup": False}
    named, exact = (
        route(model, **tiny.batch([6]), **arguments, max_divergence=budget).ahsd_stats
        for budget in ("balanced", 0)
    )
    assert named.divergence <= 0.15 and named.regret <= 0.05 * 99
    assert named.relaxed > 3 and named.target_passes < exact.target_passes
    with pytest.raises(ValueError, match='or "balanced", not'):
        route(model, **tiny.batch([6]), max_divergence="fast")


def lossy_trace(model, draft, budget, config=None, **arguments):
    output = tiny.ahsd(
        model, draft, tiny.batch([6]), budget, config, max_new_tokens=200, **arguments
    )
    return output.ahsd_stats.trace


@pytest.mark.parametrize("cap", [0, 0.004, 0.03])
def test_max_regret_caps_relaxing_at_every_prefix(route, model, cap):
    inputs = tiny.batch([6])
    arguments = {"assistant_model": tiny.noised(model, 0.2), "ahsd_config": {"bypass": False}}
    text = route(model, **inputs, **arguments, max_divergence=1, max_regret=cap, max_new_tokens=200)
    regrets = tiny.recount(model, text[0, :6].tolist(), text[0, 6:].tolist())
    totals = list(itertools.accumulate(regrets))
    assert all(total <= cap * n + 1e-3 for n, total in enumerate(totals, 1))
    assert totals[-1] >= cap * 200 / 4


def test_the_gate_stays_shut_while_max_regret_is_exceeded(model):
    draft, config = tiny.noised(model, 0.2), {"fixed_threshold": 0.0, "max_regret": 0.02}
    trace = lossy_trace(model, draft, 1, config, num_assistant_tokens=1)
    before = [0, *itertools.accumulate(token.regret for token in trace)]
    shut = [before[at] > 0.02 * (at + 1) for at in range(len(trace))]
    assert any(shut)
    assert not any(
        t.origin == "bypassed" for t, is_shut in zip(trace, shut, strict=True) if is_shut
    )
    assert any(token.origin == "bypassed" for token in trace[shut.index(True) :])


def test_idle_credit_opens_nothing(model, monkeypatch):
    monkeypatch.setattr(AcceptanceEstimator, "observe", lambda *_, **__: None)
    monkeypatch.setattr(Budget, "observe", lambda *_: None)
    trace = lossy_trace(model, model, 0.1, {"relax": False}, max_regret=9)
    assert len({token.threshold for token in trace}) == 1


def test_a_sure_target_is_never_overruled(model):
    model = tiny.sharpened(model, 4)
    trace = lossy_trace(model, tiny.noised(model, 0.1), 1, {"bypass": False, "max_regret": 100})
    relaxed = [at for at, token in enumerate(trace) if token.origin == "relaxed"]
    assert len(relaxed) > 5
    text = torch.tensor([tiny.unpadded(tiny.batch([6]))[0] + [token.token for token in trace]])
    assert model(text).logits[0, 5:][relaxed].softmax(-1).max() <= 0.9


def test_max_regret_is_checked(model, draft):
    with pytest.raises(ValueError, match="max_regret must be a number"):
        lossy_trace(model, draft, 0.1, max_regret=-1)


def test_an_exact_tie_costs_nothing(model):
    model.lm_head.weight.data[24:] = model.lm_head.weight.data[:24]
    draft = tiny.sharpened(model, 1)
    draft.lm_head.weight.data[24:] *= 1.01
    tiny.assert_equals_plain(model, draft, tiny.batch([5]), max_new_tokens=30)
    stats = tiny.ahsd(model, draft, tiny.batch([5]), 0.001, max_new_tokens=30).ahsd_stats
    assert stats.relaxed > 0
    assert stats.diverged == stats.regret == 0


@pytest.mark.parametrize("do_sample", [False, True])
@pytest.mark.parametrize("budget", [0, 0.1, 1])
def test_the_same_seed_gives_the_same_tokens(model, draft, inputs, budget, do_sample):
    def run(seed):
        torch.manual_seed(seed)
        return tiny.ahsd(
            model, draft, inputs, budget, do_sample=do_sample, max_new_tokens=30
        ).sequences

    first, other, again = run(1), run(2), run(1)
    assert torch.equal(first, again)
    assert torch.equal(first, other) != do_sample


@pytest.mark.parametrize("budget", [0.02, 0.1])
def test_many_short_answers_keep_under_the_cap_on_regret_together(budget, monkeypatch):
    """The draft is as right as it claims, and its mistakes cost what a real draft's do."""

    def pooled():
        rng, total = random.Random(0), Counter()
        for _ in range(300):
            config = AHSDConfig(max_divergence=budget)
            keeper = Gatekeeper(ConfidenceGate(adaptive=True), bypass=True)
            row = Row([0], 150, Budget(config), AcceptanceEstimator(), AcceptanceEstimator())
            while not row.finished:
                proposal, confidence = Proposal(row, row.tokens, 1), 1 - 0.7 * rng.random() ** 4
                proposal.predict(ROOT, [(1, confidence)], confidence)
                is_wrong = rng.random() > confidence - 0.002  # as in recorded traces
                row.commit(keeper.admit(proposal) or TokenTrace(1, "decoded", None, None))
                if row.budget.unaudited:
                    row.audit(is_wrong, is_wrong * rng.expovariate(1 / 2.5))
                keeper.observe(row, confidence, not is_wrong)
                row.budget.observe(1.0)
            total.update(regret=row.budget.regret, bypassed=row.stats(False).bypassed)
        return total["regret"] / (300 * 150 * config.regret_budget), total["bypassed"] / (300 * 150)

    share_of_cap, bypassed = pooled()
    assert share_of_cap < 1 and bypassed > 0.05
    monkeypatch.setattr(Budget, "risk", lambda *_: 0.3)
    assert pooled()[0] > 1


def test_no_near_tie_repeats_a_pair_of_tokens(model):
    trace = lossy_trace(model, tiny.noised(model, 0.3), 1, {"bypass": False})
    pairs = list(itertools.pairwise(token.token for token in trace))
    repeated = Counter(trace[at + 1].origin for at in range(len(pairs)) if pairs[at] in pairs[:at])
    assert sum(token.origin == "relaxed" for token in trace) > 15
    assert repeated["relaxed"] == 0 < repeated["accepted"]
