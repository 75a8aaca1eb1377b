"""What several rows have in common is read once, and lookup learns from earlier rows."""

from functools import partial

import pytest
import torch

import hf_ahsd
from hf_ahsd.engine.sequence.ngrams import Archive, NgramIndex
from hf_ahsd.executor.forward.selection import best_forward
from hf_ahsd.executor.kv.cache import Snapshot
from hf_ahsd.executor.kv.prefixes import PrefixCache
from hf_ahsd.executor.runners.base import NewRow
from hf_ahsd.executor.runners.sharing import SharingRunner
from tests import tiny

MARK = 47  # stands once in the shared prefix, and nowhere else
PREFIX = [3, MARK, *tiny.unpadded(tiny.batch([60], vocabulary=MARK))[0]]
ARGUMENTS = {"max_new_tokens": 12, "suppress_tokens": [MARK]}
STOCK_DRAFT = {"draft_precision": "stock", "lookup": False}


def prompts(lengths):
    return [PREFIX + own for own in tiny.unpadded(tiny.batch(lengths, seed=1, vocabulary=MARK))]


def readings(passes):
    return sum(int((ids == MARK).sum()) for ids in passes)


@pytest.mark.parametrize("kind", ["llama", "gemma3_text"])
def test_across_the_rows_of_a_batch(kind):
    model = tiny.build(kind)
    draft, inputs = tiny.noised(model), tiny.pad([*prompts([0, 3, 9, 30]), [5, 6]])
    with tiny.passes_of(model) as ours, tiny.passes_of(draft) as drafts:
        output = tiny.ahsd(model, draft, inputs, config=STOCK_DRAFT, **ARGUMENTS)
    assert (readings(ours), readings(drafts)) == (1, 1)
    assert torch.equal(output.sequences, model.generate(**inputs, **ARGUMENTS))
    assert output.ahsd_stats.prompt_tokens < 2 * len(PREFIX)


def test_for_several_samples_of_a_prompt(model, draft):
    arguments = ARGUMENTS | {"do_sample": True, "top_k": 1, "num_return_sequences": 4}
    with tiny.passes_of(model) as passes:
        output = tiny.ahsd(
            model, draft, tiny.pad(prompts([2])), config={"lookup": False}, **arguments
        )
    assert readings(passes) == 1
    assert torch.equal(output.sequences, model.generate(**tiny.pad(prompts([2])), **arguments))


@pytest.mark.parametrize("batch_size", [1, 3])
def test_across_the_prompts_of_a_bulk_run(model, draft, batch_size):
    rows, settings = prompts(range(1, 13)), {"max_divergence": 0, "ahsd_config": STOCK_DRAFT}
    with tiny.passes_of(model) as ours, tiny.passes_of(draft) as drafts:
        results = hf_ahsd.generate_batch(
            model,
            rows,
            assistant_model=draft,
            batch_size=batch_size,
            progress=False,
            **settings,
            **ARGUMENTS,
        )
    assert (readings(ours), readings(drafts)) == (1, 1)
    plain = model.generate(**tiny.pad(rows), **ARGUMENTS)
    assert [result.tokens for result in results] == plain[:, -12:].tolist()


def test_the_draft_reads_a_chats_history_once(model, draft):
    text, cache = PREFIX, {}
    with tiny.passes_of(draft) as passes:
        for _ in range(3):
            output = tiny.ahsd(
                model, draft, tiny.pad([text]), config=STOCK_DRAFT, **cache, **ARGUMENTS
            )
            assert torch.equal(output.sequences, model.generate(**tiny.pad([text]), **ARGUMENTS))
            assert output.ahsd_stats.accepted > 0
            text, cache = (
                [*output.sequences[0].tolist(), 8, 9],
                {"cache": output["cache"]},
            )
    assert readings(passes) == 1


def test_the_store_keeps_the_latest_texts_within_its_bound():
    cache = PrefixCache(most_bytes=100)
    for first in range(3):
        cache.add(
            None,
            None,
            [first] * 10,
            lambda length: Snapshot(length, 0, [torch.zeros(length)], 0, {}),
        )
        cache.find(None, None, [0])
    assert [cache.find(None, None, [first] * 4)[0] for first in range(3)] == [4, 0, 4]


def test_lookup_draws_on_earlier_rows(model):
    wording = {"prefix_allowed_tokens_fn": lambda _, ids: [len(ids) + 10], "max_new_tokens": 20}
    rows = [[first, 9] for first in range(1, 4)]
    first, *later = hf_ahsd.generate_batch(model, rows, batch_size=1, progress=False, **wording)
    assert first.stats.target_passes > 15
    assert all(result.stats.target_passes < 8 for result in later)


def test_the_archive_forgets_its_oldest_rows():
    archive = Archive(3)
    for start in range(0, 100_000, 100):
        archive.add(range(start, start + 100), 100)
    guess = NgramIndex(archive=archive).guess
    assert list(guess([5, 6, 7], [])) == []
    assert [token for token, _ in guess([99_995, 99_996, 99_997], [])] == [99_998, 99_999]


def test_lookup_goes_on_while_the_draft_rests(model):
    cycle = {"prefix_allowed_tokens_fn": lambda _, ids: [1 + len(ids) % 7], "max_new_tokens": 60}
    short = tiny.build("gpt2", max_position_embeddings=4)
    stats = tiny.assert_equals_plain(model, short, tiny.batch([9]), **cycle).ahsd_stats
    assert stats.draft_passes == 0
    assert stats.target_passes < 20


def test_the_archive_keeps_salts_apart_within_one_bound():
    archive = Archive(3)
    for start in range(0, 100_000, 100):
        archive.add(range(start, start + 100), 100, salt=str(start))

    def guesses(salt, token):
        return len(list(NgramIndex(archive=archive, salt=salt).guess([token], [])))

    assert [guesses(salt, 99_950) for salt in ("99900", "99800", None)] == [49, 0, 0]
    assert guesses("0", 50) == 0


@pytest.mark.parametrize("through", ["enable", "generate", "generate_batch"])
def test_a_call_gains_nothing_from_one_with_another_salt(model, draft, through):
    def stats(salt):
        arguments = ARGUMENTS | {"cache_salt": salt}
        if through == "generate_batch":
            return hf_ahsd.generate_batch(model, [PREFIX], **arguments)[0].stats
        generate = model.generate if through == "enable" else partial(hf_ahsd.generate, model)
        return generate(**tiny.pad([PREFIX]), **arguments, return_dict_in_generate=True).ahsd_stats

    settings = {"ahsd_config": {"draft_precision": "stock"}, "prefix_cache": "1MB"}
    with tiny.passes_of(draft) as passes, hf_ahsd.enable(model, draft, **settings):
        first, *others, again = map(stats, ["ann", "bob", "", None, "ann"])
    assert all(each.to_dict() == first.to_dict() for each in others)
    assert (first.prompt_tokens, again.prompt_tokens, readings(passes)) == (len(PREFIX), 1, 4)


def test_rows_that_arrive_together_share_only_within_their_salt(model):
    runner = SharingRunner(best_forward(model), slots=4)
    runner.admit([NewRow(at, PREFIX, salt) for at, salt in enumerate(["ann", "bob", "ann", None])])
    assert [runner.length(row) for row in range(4)] == [0, 0, len(PREFIX) - 1, 0]


def test_lookup_offers_no_token_that_the_vocabulary_has_lost(model):
    inputs = tiny.batch([6], vocabulary=20) | {"max_new_tokens": 30}
    with hf_ahsd.enable(model, prefix_cache="1MB"):
        assert model.generate(**inputs).max() >= 20
        model.resize_token_embeddings(20)
        ours = model.generate(**inputs)
    assert ours.tolist() == model.generate(**inputs).tolist()
