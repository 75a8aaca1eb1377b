"""Calls from many threads in one engine, and the cache that lasts from call to call."""

import contextlib
import gc
import itertools
import multiprocessing
import random
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import peft
import pytest
import torch

import hf_ahsd
from hf_ahsd.engine.params import RowInput
from hf_ahsd.engine.request import Request
from hf_ahsd.engine.speculator import Speculator
from hf_ahsd.frontend.call import Call
from hf_ahsd.frontend.routes.entry import stock_generate
from hf_ahsd.frontend.spec import SpeculatorSpec, spec_for
from tests import families, tiny
from tests.frontend.test_exceptions import Interrupted, raising_at


def enabled(model, draft=None, **options):
    return hf_ahsd.enable(model, draft, max_divergence=0, profile=tiny.PROFILE, **options)


def call(model, prompt, **arguments):
    return model.generate(**tiny.pad([prompt]), return_dict_in_generate=True, **arguments)


def text(length, seed=0):
    return tiny.unpadded(tiny.batch([length], seed))[0]


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


@contextlib.contextmanager
def queued(handle, calls):
    """Makes the calls wait in the engine in this order, and yields their futures once all do."""
    driver = handle.shared.driver
    with ThreadPoolExecutor(len(calls)) as threads:
        with driver.turn():
            futures = []
            for each in calls:
                futures.append(threads.submit(each))
                wait_until(lambda: driver.engine.waiting == len(futures))
        yield futures


@pytest.fixture
def steps(monkeypatch):
    """For each step, the length of each running row, and how much of it has been read."""
    found, step = [], Speculator.step

    def noting(speculator, groups):
        rows = [row for group in groups for row in group]
        found.append([(len(row.tokens), speculator.target.length(row)) for row in rows])
        yield from step(speculator, groups)

    monkeypatch.setattr(Speculator, "step", noting)
    return found


def draw_call(rng):
    prompt = text(90, seed=rng.randrange(3))[: rng.randint(1, 90)]
    prompt += text(rng.choice([0, 5, 300]), seed=rng.random())
    options = [
        {"do_sample": True, "seed": rng.randrange(99), "temperature": rng.choice([0.7, 1.2])},
        {"repetition_penalty": 1.3},
        {"eos_token_id": rng.randrange(1, 48)},
        {"output_logits": True},
        {"logits_processor": [lambda ids, scores: scores + ids.shape[1] % 3 * scores.cos()]},
    ]
    arguments = {k: v for each in options if rng.random() < 0.3 for k, v in each.items()}
    if not arguments and rng.random() < 0.3:
        arguments = rng.choice([{"num_beams": 2}, {"num_assistant_tokens": 2}])
    is_long = len(prompt) < 100 and rng.random() < 0.2 and "num_beams" not in arguments
    return prompt, arguments | {"max_new_tokens": rng.randint(1, 30) + 120 * is_long}


@pytest.mark.filterwarnings("ignore:AHSD cannot")
@pytest.mark.parametrize("seed", [0, 3, 5, 6])
def test_each_answer_is_the_same_as_alone_and_cold(seed, monkeypatch):
    """Calls arrive, hang up, fail and are set aside. Odd seeds have a tight limit on memory."""
    rng, model = random.Random(seed), tiny.build(("llama", "qwen2")[seed // 2 % 2])
    draft, calls = tiny.noised(model), [draw_call(rng) for _ in range(32)]
    if seed >= 4:
        hf_ahsd.pack_weights(model, "int8")
    failures = [rng.choice([None] * 9 + ["streamer", "criterion", "processor"]) for _ in calls]
    # These wait in this order, so they outgrow the limit together whenever the others arrive.
    calls[:6] = [(text(9, at), {"max_new_tokens": 170}) for at in range(6)]
    failures[:6] = [None] * 6
    delays = [rng.random() * 0.02 for _ in calls]

    def arrive(at):
        (prompt, arguments), failure, streamer = calls[at], failures[at], tiny.Recorder()
        if failure == "streamer":
            streamer.put = raising_at(1, streamer.put)
        elif failure == "criterion":
            arguments = arguments | {"stopping_criteria": [raising_at(0, None)]}
        elif failure == "processor":
            arguments = arguments | {"logits_processor": [raising_at(0, None)]}
        if at < 6:
            wait_until(lambda: handle.shared.driver.engine.waiting == at)
        time.sleep(delays[at])
        with contextlib.suppress(Interrupted):
            streams = {"streamer": streamer} if "num_beams" not in arguments else {}
            return call(model, prompt, **arguments, **streams), streamer.puts

    def admitting(speculator, rows, admit=Speculator.admit):
        admitted.extend(rows)
        admit(speculator, rows)

    admitted = []
    monkeypatch.setattr(Speculator, "admit", admitting)
    room = "240KB" if seed >= 4 else "280KB"  # an int8 model's states are smaller
    limit = {"max_kv_memory": room} if seed % 2 else {}
    with enabled(model, draft, continuous_batching=4, prefix_cache="200KB", **limit) as handle:
        with ThreadPoolExecutor(6) as threads, handle.shared.driver.turn():
            results = threads.map(arrive, range(len(calls)))
            wait_until(lambda: handle.shared.driver.engine.waiting == 6)
    assert (len(admitted) > len(set(admitted))) == bool(limit)
    spared = 0
    for (prompt, arguments), failure, result in zip(calls, failures, results, strict=True):
        has_no_streamer = failure == "streamer" and "num_beams" in arguments
        assert (result is None) == (failure is not None and not has_no_streamer)
        if result is None:
            continue
        with enabled(model, draft):
            ours, alone = result[0], call(model, prompt, **arguments)
        assert torch.equal(ours.sequences, alone.sequences)
        torch.testing.assert_close(ours.get("logits"), alone.get("logits"), rtol=0, atol=0)
        if not ours.ahsd_stats.fallback:
            assert [put[0] for put in result[1][1:]] == ours.sequences[0, len(prompt) :].tolist()
            spared += len(prompt) - ours.ahsd_stats.prompt_tokens
    assert spared > 0


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_threads_share_passes_and_each_keeps_its_budget(kind, steps):
    model = tiny.sharpened(tiny.build(kind), 4)
    draft, budgets = tiny.noised(model, 0.15), [0, 0.5, 0, 0.5]
    calls = [
        partial(call, model, text(6, at), max_new_tokens=40, max_divergence=budget)
        for at, budget in enumerate(budgets)
    ]
    with (
        enabled(model, draft, continuous_batching=True) as handle,
        queued(handle, calls) as futures,
    ):
        outputs = [each.result() for each in futures]
    assert len(steps) == max(each.ahsd_stats.target_passes for each in outputs)
    assert [each.ahsd_stats.diverged > 0 for each in outputs] == [False, True, False, True]
    for at in (0, 2):
        assert torch.equal(outputs[at].sequences, call(model, text(6, at), max_new_tokens=40)[0])


def test_a_short_prompt_overtakes_a_long_one(model, steps):
    long, short = (
        partial(call, model, text(length, length), max_new_tokens=2, prefill_chunk_size=50)
        for length in (400, 5)
    )
    with enabled(model, continuous_batching=True) as handle, queued(handle, [long, short]):
        pass
    assert [len(rows) for rows in steps[:3]] == [2, 2, 1]
    read = [rows[0][1] for rows in steps]
    assert max(after - before for before, after in itertools.pairwise(read)) <= 51


def test_a_stream_of_short_prompts_does_not_starve_a_long_one(model, steps):
    options = {"max_new_tokens": 1, "prefill_chunk_size": 50}
    calls = [partial(call, model, text(n, at), **options) for at, n in enumerate([120] + [50] * 16)]
    with enabled(model, continuous_batching=2) as handle, queued(handle, calls):
        pass
    assert steps[-1][0][0] == 50


def test_the_draft_reads_a_long_prompt_in_chunks_too():
    model = tiny.build(max_position_embeddings=2048)
    # With lookup, it would read only the prompt's two ends.
    draft, config = tiny.noised(model), {"draft_precision": "stock", "lookup": False}
    with tiny.passes_of(draft) as passes:
        tiny.assert_equals_plain(model, draft, tiny.batch([1500]), config, max_new_tokens=200)
    assert [ids.shape[1] for ids in passes if ids.shape[1] > 500] == [512, 512]


def test_an_abort_ends_the_reading_at_the_next_chunk(model, steps):
    with enabled(model, continuous_batching=True) as handle:
        arguments = {**tiny.batch([400]), "max_new_tokens": 5, "prefill_chunk_size": 50}
        prepared = Call(model, stock_generate(model), arguments, handle.defaults)
        spec = spec_for(prepared.plan(prepared.intercept({}, lambda prompt: prompt)))
        request, driver = Request(spec, [RowInput(text(400))]), handle.shared.driver
        with model.register_forward_hook(lambda *_: driver.abort(request) if steps[1:] else None):
            [output] = driver.stream([request])
    assert (len(steps), output.is_last, request.rows[0].new_tokens) == (2, True, 0)


def test_another_models_cache_fails_only_its_own_call(model):
    other = tiny.build(num_key_value_heads=4)
    cache = other(**tiny.batch([4]), use_cache=True)["cache"]
    good = partial(call, model, text(9), max_new_tokens=30)
    calls = [good, partial(good, cache=cache), good, good]
    with enabled(model, continuous_batching=2) as handle, queued(handle, calls) as futures:
        first, failed, *others = futures
        with pytest.raises(ValueError, match="another model's"):
            failed.result()
    assert all(torch.equal(each.result().sequences, good().sequences) for each in (first, *others))


@pytest.mark.parametrize("batching", [False, True])
def test_one_speculator_serves_call_after_call_until_a_model_changes(
    model, draft, batching, monkeypatch
):
    built, build = [], SpeculatorSpec.build
    monkeypatch.setattr(SpeculatorSpec, "build", lambda spec: built.append(1) or build(spec))
    arguments = {"max_new_tokens": 40, "use_cache": False, "max_divergence": 0.2}
    with enabled(model, draft, continuous_batching=batching):
        first, again = (call(model, text(9), **arguments).ahsd_stats for _ in range(2))
        hf_ahsd.generate_batch(model, [text(9)], progress=False, max_new_tokens=3)
        assert (len(built), first.to_dict()) == (1, again.to_dict())
        model.model.norm.weight.data[::2].neg_()
        ours = call(model, text(9), max_new_tokens=9, use_cache=False)
    assert len(built) == 2
    assert torch.equal(ours.sequences, call(model, text(9), max_new_tokens=9).sequences)


def test_a_forked_child_can_generate_while_a_call_runs(model):
    entered, go_on, context = (
        threading.Event(),
        threading.Event(),
        multiprocessing.get_context("fork"),
    )
    expected, answers = call(model, text(5), max_new_tokens=9).sequences.tolist(), context.Queue()

    def blocking(ids, scores):
        entered.set()
        go_on.wait(60)
        return scores

    def in_child():
        torch.set_num_threads(1)
        answers.put(call(model, text(5), max_new_tokens=9).sequences.tolist())

    with enabled(model, continuous_batching=True), ThreadPoolExecutor(1) as threads:
        threads.submit(call, model, text(5), max_new_tokens=2, logits_processor=[blocking])
        assert entered.wait(60)
        (child := context.Process(target=in_child, daemon=True)).start()
        try:
            assert answers.get(timeout=60) == expected
        finally:
            child.kill()
            go_on.set()


@pytest.mark.parametrize("disables", [False, True])
def test_the_engine_goes_with_its_handle(disables):
    model, before = tiny.build(), set(threading.enumerate())
    handle = enabled(model, continuous_batching=True, prefix_cache="1MB")
    call(model, text(40), max_new_tokens=9)
    [thread] = set(threading.enumerate()) - before
    kept = [weakref.ref(each) for each in (handle.shared.archive, handle.shared.driver.engine)]
    if disables:
        handle.disable()
    else:
        del model, handle
    wait_until(lambda: gc.collect() >= 0 and not thread.is_alive())
    assert [each() for each in kept] == [None, None]


def test_a_hook_that_changes_unseen_never_meets_stale_states(model):
    vector = torch.zeros(32)
    model.model.embed_tokens.register_forward_hook(lambda *a: a[2] + vector)
    with enabled(model, prefix_cache="1MB"), pytest.warns(UserWarning, match="because a hook"):
        call(model, text(40), max_new_tokens=9)
        vector += torch.linspace(-1, 1, 32)
        ours = call(model, text(40), max_new_tokens=9)
    assert torch.equal(ours.sequences, call(model, text(40), max_new_tokens=9).sequences)


def test_a_failed_call_frees_its_slot_and_a_slow_streamer_holds_up_nobody(model):
    slow, failing, go_on = tiny.Recorder(), tiny.Recorder(), threading.Event()
    slow.put, failing.put = lambda _: go_on.wait(60), raising_at(1, failing.put)
    with enabled(model, continuous_batching=1), ThreadPoolExecutor(1) as threads:
        blocked = threads.submit(call, model, text(5), max_new_tokens=9, streamer=slow)
        with pytest.raises(Interrupted):
            call(model, text(5), max_new_tokens=500, streamer=failing)
        expected = call(model, text(5), max_new_tokens=9).sequences
        assert not blocked.done()
        go_on.set()
        assert torch.equal(blocked.result().sequences, expected)


@pytest.mark.parametrize("name", ["bloom", "t5", "mamba"])
def test_calls_that_cannot_share_take_turns(name):
    model, draft = families.pair(name)
    batches = [families.inputs(name, [3 + at], at) | {"max_new_tokens": 9} for at in range(4)]
    with enabled(model, draft, continuous_batching=True, prefix_cache="1MB"):
        ours = list(ThreadPoolExecutor(4).map(lambda each: model.generate(**each), batches))
    assert all(map(torch.equal, ours, (model.generate(**each) for each in batches)))


@pytest.mark.parametrize("kind", ["llama", "gpt2", "gemma3_text"])
@pytest.mark.parametrize("batching", [False, True])
def test_a_turn_reads_only_what_is_new(kind, batching):
    model, chat, turns = tiny.build(kind), [], []
    with enabled(model, tiny.noised(model), prefix_cache="1MB", continuous_batching=batching):
        for turn in range(5):
            turns.append(call(model, asked := chat + text(20, turn), max_new_tokens=10))
            chat = turns[-1].sequences[0].tolist()
        again = call(model, asked, max_new_tokens=10)
        edited = call(model, chat[:50] + [47 - chat[50]] * 10, max_new_tokens=10)
    # The last token of an answer was never read.
    assert [each.ahsd_stats.prompt_tokens for each in turns] == [20, 21, 21, 21, 21]
    assert (again.ahsd_stats.prompt_tokens, edited.ahsd_stats.prompt_tokens) == (1, 10)
    assert again.ahsd_stats.target_passes <= turns[-1].ahsd_stats.target_passes
    for each in (turns[-1], again, edited):
        plain = call(model, each.sequences[0, :-10].tolist(), max_new_tokens=10)
        assert torch.equal(each.sequences, plain.sequences)


def test_the_least_recently_used_text_is_dropped(model):
    per_text = 40 * 2 * 2 * 16 * 4
    with enabled(model, prefix_cache=2 * per_text) as handle:
        read = [
            call(model, text(40, seed), max_new_tokens=1).ahsd_stats.prompt_tokens
            for seed in (1, 2, 1, 3, 1, 2)
        ]
        assert handle.shared.prefix_cache.bytes == 2 * per_text
    assert [count < 30 for count in read] == [False, False, True, False, True, False]


def test_changed_weights_and_adapters_never_meet_stale_states(model):
    config = peft.LoraConfig(target_modules=["k_proj", "v_proj"], init_lora_weights=False)
    attention, arguments = (
        model.model.layers[0].self_attn,
        {"max_new_tokens": 4, "output_logits": True},
    )
    changes = [
        lambda: attention.k_proj.weight.detach().mul_(-1),
        lambda: attention.v_proj.weight.data.mul_(-1),
        lambda: model.load_state_dict(tiny.build(seed=1).state_dict()),
        lambda: model.add_adapter(config, "one"),
        lambda: model.add_adapter(config, "two"),
        lambda: model.set_adapter("one"),
        model.disable_adapters,
        model.enable_adapters,
    ]
    with enabled(model, prefix_cache="1MB", continuous_batching=True):
        for change in changes:
            call(model, text(40), **arguments)
            change()
            with torch.no_grad():
                expected = model(torch.tensor([text(40)])).logits[:, -1]
            ours = call(model, text(40), **arguments).logits[0]
            torch.testing.assert_close(ours, expected, atol=1e-3, rtol=1e-3)


def test_bad_options_are_named(model):
    for name, value in (
        ("continuous_batching", 0),
        ("prefix_cache", "much"),
        ("prefix_cache", True),
        ("max_kv_memory", "all"),
    ):
        with pytest.raises(ValueError, match=name):
            hf_ahsd.enable(model, **{name: value})
    with pytest.raises(ValueError, match=r"an argument of hf_ahsd\.enable"):
        hf_ahsd.generate(model, **tiny.batch([3]), prefix_cache="1GB")
    assert "generate" not in vars(model)
