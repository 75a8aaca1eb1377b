"""Keys and values take memory by the tokens in use, and stay within `max_kv_memory`."""

import logging
from functools import partial

import pytest
import torch

import hf_ahsd
from hf_ahsd.engine.speculator import Speculator
from hf_ahsd.executor.forward.selection import best_forward
from hf_ahsd.executor.kv.dense import DenseCache
from hf_ahsd.executor.model.info import model_info
from hf_ahsd.executor.runners.base import ForwardRequest, NewRow, PrefillChunk
from hf_ahsd.executor.runners.sharing import SharingRunner
from hf_ahsd.executor.runners.slots import SlotRunner
from tests import families, tiny
from tests.engine.test_continuous_batching import call, enabled, queued, text

LONG = {"max_position_embeddings": 8192}


@pytest.fixture(params=["core", "torch"])
def either_cache(request):
    if request.param == "torch":
        request.getfixturevalue("without_core")


def held_bytes(runner, rows):
    if isinstance(cache := runner.cache, DenseCache):
        return sum(buffer.nbytes for buffer in cache.buffers.values())
    tables = [table for row in rows for table in cache.slot(row).blocks.tables]
    return sum({id(block): block.nbytes for table in tables for block in table.blocks}.values())


@torch.no_grad()
def read(runner, row, tokens):
    while runner.backlog(row, tokens):
        runner.prefill([PrefillChunk(row, tokens, 100)])
    return runner.forward([ForwardRequest(row, tokens)])[0]


def test_a_long_rows_memory_goes_back_when_it_leaves(either_cache):
    runner = SlotRunner(best_forward(tiny.build(**LONG)), slots=8)
    for row in range(7):
        read(runner, row, text(20, row))
    before = held_bytes(runner, range(7))
    read(runner, 7, text(3000))
    assert held_bytes(runner, range(8)) > 3 * before
    runner.release(7)
    assert held_bytes(runner, range(7)) == before


def test_a_layer_with_a_window_keeps_only_that(either_cache):
    runner, tokens = SlotRunner(best_forward(tiny.build("mistral", **LONG)), slots=1), text(5000)
    sizes = []
    for end in range(100, 5001, 100):
        read(runner, 0, tokens[:end])
        sizes.append(held_bytes(runner, [0]))
    assert max(sizes) == max(sizes[:8])


@pytest.mark.parametrize(("kind", "lengths"), [("mistral", [300]), ("gemma3_text", [300, 20, 170])])
def test_sliding_changes_no_token(kind, lengths, either_cache):
    model = tiny.build(kind, sliding_window=9)
    arguments = {"max_new_tokens": 150, "prefill_chunk_size": 64, "use_cache": False}
    ours = tiny.ahsd(model, tiny.noised(model), inputs := tiny.batch(lengths), **arguments)
    assert torch.equal(ours.sequences, model.generate(**inputs, max_new_tokens=150))


def test_a_cache_with_windows_can_be_returned_and_passed_back(either_cache):
    model, prompt, cache = tiny.build("gemma3_text"), text(200), {}
    for _ in range(3):
        ours = tiny.ahsd(model, None, tiny.pad([prompt]), max_new_tokens=80, **cache)
        assert torch.equal(ours.sequences, call(model, prompt, max_new_tokens=80).sequences)
        prompt, cache = [*ours.sequences[0].tolist(), 8, 9], {"cache": ours["cache"]}


@pytest.mark.parametrize("precision", ["bfloat16", "float16", "int8"])
def test_16_bit_states_take_about_half_and_survive_an_export(precision):
    model, tokens = tiny.build(head_dim=64), text(300)
    read(wide := SlotRunner(best_forward(model), 1), 0, tokens)
    if precision == "int8":
        hf_ahsd.pack_weights(model, "int8")
    else:
        model.to(getattr(torch, precision))
    runner = SlotRunner(best_forward(model), 2)
    read(runner, 0, tokens[:-1])
    assert held_bytes(runner, [0]) < 0.52 * held_bytes(wide, [0])
    runner.cache.load(1, runner.cache.export(0))
    assert torch.equal(read(runner, 0, tokens), read(runner, 1, tokens))


def test_rows_share_the_full_blocks_of_a_common_prefix():
    runner = SharingRunner(best_forward(tiny.build(**LONG)), slots=4)
    prompts = [[*text(1300), row, 1] for row in range(4)]
    runner.admit([NewRow(row, prompt) for row, prompt in enumerate(prompts)])
    for row, prompt in enumerate(prompts):
        read(runner, row, prompt)
    assert 11 * held_bytes(runner, range(4)) == 14 * held_bytes(runner, [0])


def test_a_row_reads_its_own_prompt_if_the_one_that_it_waits_for_leaves(model):
    runner = SharingRunner(best_forward(model), slots=3)
    prompts = [[*text(200), row, 1] for row in range(3)]
    runner.admit([NewRow(row, prompt) for row, prompt in enumerate(prompts)])
    runner.prefill([PrefillChunk(0, prompts[0], 50)])
    runner.release(0)
    for row in (2, 1):
        alone = SlotRunner(best_forward(model), slots=1)
        assert torch.equal(read(runner, row, prompts[row]), read(alone, 0, prompts[row]))


@pytest.mark.parametrize("name", ["gemma4_text", "olmo2", "qwen3_moe"])
def test_layers_declare_what_they_keep(name, without_core):
    model, _ = families.pair(name)
    read(runner := SlotRunner(best_forward(model), slots=1), 0, [3, 4, 5])
    shapes = [(len(keys), keys.shape[2]) for keys, _ in runner.cache.export(0).layers]
    assert shapes == [layer[:2] for layer in model_info(model).key_values]


@pytest.mark.parametrize(
    ("drafting", "sampling"), [("draft", {"do_sample": True, "seed": 3}), ("self", {}), (None, {})]
)
def test_calls_are_set_aside_and_resume_with_the_same_tokens(
    model, sampling, drafting, monkeypatch
):
    admitted, admit = [], Speculator.admit
    monkeypatch.setattr(
        Speculator, "admit", lambda self, rows: admitted.extend(rows) or admit(self, rows)
    )
    draft = tiny.noised(model) if drafting == "draft" else drafting
    calls = [partial(call, model, text(20, at), max_new_tokens=250, **sampling) for at in range(4)]
    limit = 230_000 if drafting else 130_000
    with enabled(model, draft, continuous_batching=True, max_kv_memory=limit) as handle:
        with queued(handle, calls) as futures:
            together = [each.result().sequences for each in futures]
        assert len(admitted) > len(calls)
        assert all(
            torch.equal(ours, c().sequences) for ours, c in zip(together, calls, strict=True)
        )


def test_a_bulk_run_stays_within_the_limit(model, monkeypatch):
    prompts, lengths, step = [text(60, at) for at in range(9)], [], Speculator.step
    expected = hf_ahsd.generate_batch(model, prompts, progress=False, max_new_tokens=60)

    def noting(speculator, groups):
        lengths.append(sum(len(row.tokens) for group in groups for row in group))
        return step(speculator, groups)

    monkeypatch.setattr(Speculator, "step", noting)
    with enabled(model, max_kv_memory=400 * 256):
        results = hf_ahsd.generate_batch(model, prompts, progress=False, max_new_tokens=60)
    assert [each.tokens for each in results] == [each.tokens for each in expected]
    assert 120 < max(lengths) <= 400


@pytest.mark.parametrize("batching", [False, True])
def test_a_call_that_cannot_fit_says_so(model, batching):
    streamer = tiny.Recorder()
    with enabled(model, continuous_batching=batching, max_kv_memory="50KB"):
        for length, new_tokens in ((300, 1), (5, 300)):
            with pytest.raises(ValueError, match="max_kv_memory is 50,000"):
                call(model, text(length), max_new_tokens=new_tokens, streamer=streamer)
        assert len(streamer.puts) == 2  # the prompts alone
        may_end = {"max_new_tokens": 300, "eos_token_id": 5}
        with pytest.raises(ValueError, match="max_kv_memory is 50,000"):
            call(model, text(5), **may_end, suppress_tokens=[5])
        assert call(model, text(5), **may_end, sequence_bias={(5,): 99.0}).sequences[0, -1] == 5


def test_a_text_that_the_prefix_cache_cuts_is_logged(model, caplog):
    with enabled(model, prefix_cache="80KB"), caplog.at_level(logging.WARNING, "hf_ahsd"):
        read = [call(model, text(400), max_new_tokens=1).ahsd_stats.prompt_tokens for _ in range(2)]
    assert read == [400, 400 - 256]
    assert "room for only 256 of a text's 400 tokens" in caplog.text
