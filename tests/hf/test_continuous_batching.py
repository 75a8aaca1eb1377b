"""Calls from many threads in one engine, and the cache that lasts from call to call."""

import contextlib
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import peft
import pytest
import torch

import hf_ahsd
from hf_ahsd.engine.speculator import Engine
from tests import families, tiny
from tests.hf.test_exceptions import Interrupted, raising_at


def enabled(model, draft=None, **options):
    return hf_ahsd.enable(model, draft, max_divergence=0, profile=tiny.PROFILE, **options)


def call(model, prompt, **arguments):
    return model.generate(**tiny.pad([prompt]), return_dict_in_generate=True, **arguments)


def text(length, seed=0):
    return tiny.unpadded(tiny.batch([length], seed))[0]


@contextlib.contextmanager
def gathering(handle, count, monkeypatch):
    """The engine's first round waits for `count` calls. It yields the rows of each round."""
    line, step, rounds = handle.defaults["kept"]["batcher"]._line, Engine.step, []

    def waiting_step(engine, on_commit):
        deadline = time.monotonic() + 60
        while not rounds and len(line) + len(engine.rows) < count and time.monotonic() < deadline:
            time.sleep(0.01)
        rounds.append([row.new_tokens for row in engine.rows])
        step(engine, on_commit)

    monkeypatch.setattr(Engine, "step", waiting_step)
    with handle:
        yield rounds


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
    return prompt, arguments | {"max_new_tokens": rng.randint(1, 30)}


@pytest.mark.filterwarnings("ignore:AHSD cannot")
@pytest.mark.parametrize("seed", range(4))
def test_each_answer_is_the_same_as_alone_and_cold(seed):
    rng, model = random.Random(seed), tiny.build(("llama", "qwen2")[seed % 2])
    draft, calls = tiny.noised(model), [draw_call(rng) for _ in range(40)]
    if seed >= 2:
        hf_ahsd.pack_weights(model, "int8")
    failures = [rng.choice([None] * 9 + ["streamer", "criterion", "processor"]) for _ in calls]
    delays = [rng.random() * 0.02 for _ in calls]

    def arrive(request, failure, delay):
        (prompt, arguments), streamer = request, tiny.Recorder()
        if failure == "streamer":
            streamer.put = raising_at(3, streamer.put)
        elif failure == "criterion":
            arguments = arguments | {"stopping_criteria": [raising_at(2, lambda i, _: i[:, 0] < 0)]}
        elif failure == "processor":
            arguments = arguments | {"logits_processor": [raising_at(0, None)]}
        time.sleep(delay)
        with contextlib.suppress(Interrupted):
            streams = {} if "num_beams" in arguments else {"streamer": streamer}
            return call(model, prompt, **arguments, **streams), streamer.puts

    with enabled(model, draft, continuous_batching=4, prefix_cache="200KB"):
        with ThreadPoolExecutor(6) as threads:
            results = list(threads.map(arrive, calls, failures, delays))
    spared = 0
    for (prompt, arguments), failure, result in zip(calls, failures, results, strict=True):
        assert result is None if failure == "processor" else result or failure
        if result is None or failure:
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
def test_threads_share_passes_and_each_keeps_its_budget(kind, monkeypatch):
    model = tiny.sharpened(tiny.build(kind), 4)
    draft, budgets = tiny.noised(model, 0.15), [0, 0.5, 0, 0.5]

    def answer(at):
        return call(model, text(6, at), max_new_tokens=40, max_divergence=budgets[at])

    with gathering(enabled(model, draft, continuous_batching=True), 4, monkeypatch) as rounds:
        outputs = list(ThreadPoolExecutor(4).map(answer, range(4)))
    assert max(map(len, rounds)) == 4
    assert len(rounds) <= max(each.ahsd_stats.target_passes for each in outputs) + 1
    assert [each.ahsd_stats.diverged > 0 for each in outputs] == [False, True, False, True]
    for at in (0, 2):
        assert torch.equal(outputs[at].sequences, call(model, text(6, at), max_new_tokens=40)[0])


def test_a_long_prompt_is_read_between_the_others_rounds(model, monkeypatch):
    def answer(length):
        time.sleep(0.2 * (length > 9))
        return call(model, text(length), max_new_tokens=100, prefill_chunk_size=50)

    with gathering(enabled(model, continuous_batching=True), 2, monkeypatch) as rounds:
        list(ThreadPoolExecutor(2).map(answer, [5, 400]))
    reading = [max(counts) for counts in rounds if len(counts) == 2 and not min(counts)]
    assert len(set(reading)) >= 6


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
        assert handle.defaults["kept"]["prefix_cache"].bytes == 2 * per_text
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
    ):
        with pytest.raises(ValueError, match=name):
            hf_ahsd.enable(model, **{name: value})
    with pytest.raises(ValueError, match=r"an argument of hf_ahsd\.enable"):
        hf_ahsd.generate(model, **tiny.batch([3]), prefix_cache="1GB")
    assert "generate" not in vars(model)
