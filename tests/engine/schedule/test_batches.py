"""Rows that advance at their own pace, and the buckets that verify them."""

import itertools
import random

import pytest

from hf_ahsd.engine.schedule.buckets import TokenDemand, plan_buckets
from hf_ahsd.executor.kv.dense import DenseCache
from hf_ahsd.executor.profile import Profile
from hf_ahsd.frontend.planning.toy_models import NOMINAL_COSTS
from hf_ahsd.kernels.timings.curves import Costs, PassCost
from tests import tiny

COSTLY_PASSES = PassCost((1, 101), (100.0, 110.0))
COSTLY_TOKENS = PassCost((1, 101), (2.0, 102.0))


@pytest.mark.parametrize("seed", range(30))
def test_each_row_equals_its_solo_run(model, seed):
    rng = random.Random(seed)
    inputs = tiny.batch([rng.randint(1, 25) for _ in range(rng.randint(2, 9))], seed)
    draft = tiny.noised(model, rng.choice([0, 0.05, 0.2, 2]))
    arguments = {"max_new_tokens": 25, "eos_token_id": rng.sample(range(1, 48), rng.randint(1, 4))}
    sequences = tiny.ahsd(model, draft, inputs, **arguments).sequences
    width = inputs["input_ids"].shape[1]
    assert sequences[:, :width].equal(inputs["input_ids"])
    for prompt, row in zip(tiny.unpadded(inputs), sequences[:, width:].tolist(), strict=True):
        solo = model.generate(**tiny.pad([prompt]), **arguments)[0, len(prompt) :].tolist()
        assert row == solo + [tiny.PAD] * (len(row) - len(solo))


def good_for_short_rows(model):
    draft = tiny.sharpened(model, 30)

    def spoil(module, args, kwargs, output):
        output.logits[kwargs["position_ids"][:, -1] >= 100] *= -1

    draft.register_forward_hook(spoil, with_kwargs=True)
    return draft


def test_buckets_split_or_merge_by_cost_and_give_the_same_tokens(model):
    draft, inputs = good_for_short_rows(model), tiny.batch([100, 3, 101, 4])
    plain = model.generate(**inputs, max_new_tokens=60)
    rounds = {}
    for name, cost in (
        ("split", PassCost((1, 101), (6.0, 106.0))),
        ("merged", PassCost((1, 101), (1e4, 1e4 + 10))),
    ):
        profile = Profile(Costs(cost, PassCost((1, 2), (0.01, 0.01))), 0, 0.75)
        log = []
        with tiny.passes_of(model, log):
            draft_hook = draft.register_forward_pre_hook(lambda *_, log=log: log.append(None))
            output = tiny.ahsd(
                model, draft, inputs, profile=profile, max_new_tokens=60, num_assistant_tokens=10
            )
            draft_hook.remove()
        assert output.sequences.equal(plain)
        between_drafts = itertools.groupby(log, lambda ids: ids is not None)
        rounds[name] = [
            [tuple(ids.shape) for ids in run] for is_target, run in between_drafts if is_target
        ]
        passes = [row.target_passes for row in output.ahsd_stats.rows]
        assert passes[1] < passes[0] / 3  # no row waits for the batch minimum

    decoding = rounds["split"][1:]
    assert any(
        len(shapes) == 2 and shapes[0][0] == shapes[1][0] == 2 and shapes[0][1] < shapes[1][1]
        for shapes in decoding
    )
    assert all([rows for rows, _ in shapes] == [4] for shapes in rounds["merged"][:2])


def test_finished_rows_and_padding_cost_no_compute(model, draft):
    inputs = tiny.batch([400, 3, 4])
    end = model.generate(**inputs, max_new_tokens=1)[0, -1].item()
    with tiny.passes_of(model) as passes, tiny.passes_of(draft) as drafted:
        output = tiny.ahsd(model, draft, inputs, max_new_tokens=20, eos_token_id=end)
    assert sum(ids.numel() for ids in drafted) < 2 * 400
    assert output.ahsd_stats.rows[0].new_tokens == 1
    assert max(len(ids) for ids in passes) == 2
    assert [len(ids) for ids in passes if ids.shape[1] >= 400] == [1]


def test_the_planner_splits_only_when_padding_costs_more_than_a_pass():
    bids = [TokenDemand(1), TokenDemand(1, [1.0] * 9), TokenDemand(1), TokenDemand(1, [1.0] * 9)]
    assert plan_buckets(bids, COSTLY_TOKENS, rate=0.6) == [([0, 2], 1), ([1, 3], 10)]
    assert plan_buckets(bids, COSTLY_PASSES, rate=0.1) == [([0, 2, 1, 3], 10)]
    assert len(plan_buckets(bids, COSTLY_TOKENS, rate=0.6, split=False)) == 1


def test_the_planner_trims_a_lone_long_block_that_pays_for_neither():
    bids = [*[TokenDemand(1, [0.9])] * 7, TokenDemand(1, [0.9, 0.8, 0.7])]
    assert plan_buckets(bids, PassCost((1, 101), (20.0, 120.0)), rate=0.3) == [(list(range(8)), 2)]


@pytest.mark.parametrize("seed", range(20))
def test_every_row_lands_in_one_bucket_that_holds_its_required_tokens(seed):
    rng = random.Random(seed)
    bids = [
        TokenDemand(
            rng.choice([1, 2, 300]),
            sorted((rng.random() for _ in range(rng.randint(0, 8))), reverse=True),
        )
        for _ in range(rng.randint(1, 20))
    ]
    buckets = plan_buckets(bids, rng.choice([COSTLY_TOKENS, NOMINAL_COSTS.target]), rng.random())
    assert sorted(row for bucket in buckets for row in bucket.rows) == list(range(len(bids)))
    assert all(bids[row].required <= bucket.width for bucket in buckets for row in bucket.rows)


def test_a_costly_draft_is_not_even_given_the_prompt(model, draft, inputs):
    profile = Profile(Costs(NOMINAL_COSTS.target, NOMINAL_COSTS.target), 0, 0.75)
    output = tiny.assert_equals_plain(model, draft, inputs, max_new_tokens=20)
    assert output.ahsd_stats.draft_passes > 0
    assert (
        tiny.ahsd(model, draft, inputs, profile=profile, max_new_tokens=20).ahsd_stats.draft_passes
        == 0
    )


def test_siblings_lengthen_passes(model):
    draft = tiny.noised(model, 0.2)
    tree, chain = (
        tiny.assert_equals_plain(
            model, draft, tiny.batch([5]), {"siblings": on}, max_new_tokens=150
        ).ahsd_stats
        for on in (True, False)
    )
    assert tree.tokens_per_target_pass > 1.1 * chain.tokens_per_target_pass


def test_a_jump_in_cost_is_paid_only_by_a_block_that_earns_it(model):
    jump = PassCost((1, 3, 100), (10.0, 20.0, 25.0))
    assert plan_buckets([TokenDemand(1, [0.4, 0.2])], jump, rate=0.1) == [([0], 1)]
    # This draft is right far more often than it claims, so its blocks look worse than its pace.
    profile = Profile(Costs(jump, NOMINAL_COSTS.draft), 0, 0.75)
    output = tiny.ahsd(
        model, tiny.noised(model, 0.03), tiny.batch([5]), profile=profile, max_new_tokens=200
    )
    assert output.ahsd_stats.tokens_per_target_pass > 2.5


def test_the_cache_is_not_copied_while_prompts_are_read(model, monkeypatch, without_core):
    tiny.ahsd(model, None, tiny.batch([5]), max_new_tokens=2)  # the first call has a trial
    sizes, provide = set(), DenseCache._buffer

    def recording(*arguments, **options):
        sizes.add((buffer := provide(*arguments, **options)).shape)
        return buffer

    monkeypatch.setattr(DenseCache, "_buffer", recording)
    tiny.ahsd(model, None, tiny.batch([5, 120, 40]), max_new_tokens=2, prefill_chunk_size=8)
    assert len(sizes) == 1
