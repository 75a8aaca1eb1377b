"""Compiled passes give plain's tokens from a few whole graphs, within CUDA graphs' rules."""

import copy
import functools
import random
import warnings
from concurrent.futures import ThreadPoolExecutor

import peft
import pytest
import torch
from transformers import AutoModelForCausalLM, CompileConfig

import hf_ahsd
from hf_ahsd.engine.speculator import Speculator
from hf_ahsd.executor.compiled.shapes import PaddedCost
from hf_ahsd.kernels.timings.curves import PassCost
from tests import families, tiny
from tests.drafts.heads.conftest import samples  # noqa: F401
from tests.fake_graph import INSIDE, FakeGraphs
from tests.server.in_process import load_pair, serving
from tests.test_differential import draw_arguments, draw_lengths

pytestmark = [
    pytest.mark.usefixtures("without_core"),
    pytest.mark.filterwarnings("error:AHSD", "ignore:Unfeasible length"),
]
KINDS = ["llama", "qwen3", "gemma3_text", "mixtral"]


@functools.cache
def compiled_pair(kind):
    """Tests share these, and so their graphs."""
    model = tiny.build(kind, max_position_embeddings=4096)
    return model, tiny.noised(model, 0.05), FakeGraphs()


def assert_compiled_equals_plain(model, draft, inputs, how, config=None, **arguments):
    ours = tiny.ahsd(model, draft, inputs, config=config, compile=how, **arguments)
    assert ours.ahsd_stats.compiled
    assert ours.sequences.tolist() == model.generate(**inputs, **arguments).tolist()
    return ours.ahsd_stats


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_random_calls_equal_plain(kind):
    model, draft, backend = compiled_pair(kind)
    for seed in range(8):
        rng = random.Random(seed)
        lengths = draw_lengths(rng)
        lengths = (lengths * 3)[:3] if lengths[1:] else lengths  # which saves graphs
        arguments = draw_arguments(rng, max(lengths))
        config = {name: rng.random() < 0.8 for name in ("siblings", "lookup", "adaptive_blocks")}
        inputs, own = tiny.batch(lengths, seed), rng.choice([draft, draft, None])
        assert_compiled_equals_plain(model, own, inputs, backend.config, config, **arguments)
    assert backend.replays > 30


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["mixtral", pytest.param("gemma3_text", marks=pytest.mark.long)])
def test_through_inductor(kind):
    model, fixed = tiny.build(kind), {"adaptive_blocks": False}
    stats = assert_compiled_equals_plain(
        model, model, tiny.batch([9]), True, fixed, max_new_tokens=20, num_assistant_tokens=2
    )
    assert stats.tokens_per_target_pass > 2


def test_sampling_draws_what_it_draws_uncompiled():
    model, backend = tiny.build(num_hidden_layers=1), FakeGraphs()
    draft = tiny.noised(model)
    arguments = {"do_sample": True, "top_p": 0.9, "seed": 3, "max_new_tokens": 30}
    compiled, uncompiled = (
        tiny.ahsd(model, draft, tiny.batch([7, 2, 5]), compile=how, **arguments)
        for how in (backend.config, False)
    )
    assert (compiled.ahsd_stats.compiled, uncompiled.ahsd_stats.compiled) == (True, False)
    assert torch.equal(compiled.sequences, uncompiled.sequences)


@pytest.mark.slow
def test_calls_of_any_length_share_a_few_graphs_and_their_addresses():
    model, backend, rng = tiny.build(max_position_embeddings=4096), FakeGraphs(), random.Random(0)
    draft, counts = tiny.noised(model), []
    for _ in range(2):
        for _ in range(50):
            inputs = tiny.batch([round(2 ** rng.uniform(0, 10.5))], rng.randrange(99))
            new = rng.randint(1, 24)
            tiny.ahsd(model, draft, inputs, compile=backend.config, max_new_tokens=new)
        counts.append((len(backend.graphs), backend.recordings))
    assert 4 <= counts[0][0] == counts[1][0] <= 2 * 12
    assert counts[1][1] - counts[0][1] <= counts[0][0]  # the memory may have grown once


@pytest.mark.parametrize("layers", [1, pytest.param(32, marks=pytest.mark.long)])
def test_a_greedy_round_sends_few_operations_beside_its_graphs(layers, monkeypatch):
    model, backend = tiny.build(num_hidden_layers=layers), FakeGraphs()
    call = functools.partial(
        tiny.ahsd, model, None, tiny.batch([9]), compile=backend.config, max_new_tokens=40
    )
    call(), call()
    step = Speculator.step
    monkeypatch.setattr(Speculator, "step", torch.profiler.record_function("round")(step))
    with torch.profiler.profile() as profile:
        call()

    def sent(event):
        if event.name.startswith("aten::"):
            return not getattr(getattr(torch.ops.aten, event.name[6:]), "default", event).is_view
        return 0 if event.name == INSIDE else sum(map(sent, event.cpu_children))

    counts = [sent(each) for each in profile.events() if each.name == "round"]
    assert len(counts) > 10
    assert max(counts[2:]) <= 40


@pytest.mark.parametrize("way", ["static cache", "config", "forward", "module", "layers"])
def test_it_compiles_wherever_generate_would(way):
    model, inputs, backend = tiny.build(num_hidden_layers=1), tiny.batch([6]), FakeGraphs()
    plain, arguments = model.generate(**inputs, max_new_tokens=12), {}
    if way == "forward":
        model.forward = torch.compile(model.forward, backend=backend)
    for each in {"module": [model], "layers": model.model.layers}.get(way, []):
        each.compile(backend=backend)
    if way in ("static cache", "config"):
        arguments["compile_config"] = backend.config
    if way == "static cache":
        arguments["cache_implementation"] = "static"
    config = {"adaptive_blocks": False, "lookup": False}
    ours = tiny.ahsd(
        model, model, inputs, 0, config, max_new_tokens=12, num_assistant_tokens=2, **arguments
    )
    assert torch.equal(ours.sequences, plain)
    assert (len(backend.graphs), ours.ahsd_stats.compiled) == (1, True)
    assert ours.ahsd_stats.accepted > 6


def test_cuda_graphs_asks_for_compiled_passes(model, monkeypatch):
    settings = []
    monkeypatch.setattr(torch, "compile", lambda code, **given: settings.append(given) or code)
    tiny.assert_equals_plain(model, None, tiny.batch([6]), {"cuda_graphs": True}, max_new_tokens=9)
    assert {each["mode"] for each in settings} == {"reduce-overhead"}
    with pytest.raises(ValueError, match="compile=False forbids"):
        tiny.ahsd(model, None, tiny.batch([6]), 0, {"cuda_graphs": True}, compile=False)


def _refuse(graph, examples):
    raise NotImplementedError("no such kernel")


@pytest.mark.parametrize(
    ("config", "reason"),
    [
        (FakeGraphs(spoil=lambda each: each.flip(-1)).config, "did not give the uncompiled"),
        (CompileConfig(backend=_refuse, mode=None), "did not compile"),
    ],
    ids=["wrong results", "an exception"],
)
def test_a_graph_that_fails_is_named_once_and_not_used(model, config, reason):
    inputs = tiny.batch([6])
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        outputs = [tiny.ahsd(model, None, inputs, compile=config, max_new_tokens=20) for _ in "12"]
    assert [reason in str(each.message) for each in said if "AHSD" in str(each.message)] == [True]
    for each in outputs:
        assert torch.equal(each.sequences, model.generate(**inputs, max_new_tokens=20))
        assert not each.ahsd_stats.compiled


def test_a_model_that_cannot_be_compiled_keeps_speculating_or_keeps_its_compiled_step():
    (model, draft), backend = families.pair("lfm2"), FakeGraphs()
    inputs = families.inputs("lfm2", [6])
    with pytest.warns(UserWarning, match="uncompiled, because it has to run on its own cache"):
        ours = tiny.ahsd(model, draft, inputs, compile=backend.config, max_new_tokens=12)
    assert (ours.ahsd_stats.accepted > 0, backend.graphs) == (True, [])

    model, backend = tiny.build("bloom", attention="eager"), FakeGraphs()
    static = {"cache_implementation": "static", "compile_config": backend.config}
    model.get_compiled_call = lambda _: model.__call__
    with pytest.warns(UserWarning, match="compiled step"):
        ours = tiny.ahsd(model, None, tiny.batch([5]), max_new_tokens=4, **static)
    assert ours.ahsd_stats.fallback


@pytest.mark.slow
def test_an_unmerged_adapter_is_compiled_and_can_be_switched_off(model, draft):
    settings = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
    tuned, backend = peft.get_peft_model(copy.deepcopy(model), settings).eval(), FakeGraphs()
    call = functools.partial(assert_compiled_equals_plain, tuned, draft, tiny.batch([6]))
    call(backend.config, max_new_tokens=20)
    with tuned.disable_adapter():
        call(backend.config, max_new_tokens=20)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["trained", "deepspec-dspark", "zlab-dflash2"])
def test_a_head_guesses_as_it_does_uncompiled(samples, name):  # noqa: F811
    model, backend = AutoModelForCausalLM.from_pretrained(samples / "target"), FakeGraphs()
    head, inputs = hf_ahsd.load_draft(samples / name), tiny.batch([8, 5])
    config = {"adaptive_blocks": False, "lookup": False, "draft_precision": "auto"}
    compiled = assert_compiled_equals_plain(
        model, head, inputs, backend.config, config, max_new_tokens=24
    )
    uncompiled = tiny.ahsd(model, head, inputs, 0, config, max_new_tokens=24).ahsd_stats
    assert backend.replays > compiled.target_passes + compiled.draft_passes / 2
    assert [each.confidence or 0 for each in compiled.trace] == pytest.approx(
        [each.confidence or 0 for each in uncompiled.trace], abs=1e-3
    )


@pytest.mark.slow
def test_threads_take_turns_with_the_graphs():
    model, draft, backend = compiled_pair("llama")
    inputs = [tiny.batch([length], length) for length in range(2, 8)]
    call = functools.partial(assert_compiled_equals_plain, model, draft, how=backend.config)
    with ThreadPoolExecutor(3) as pool:
        assert all(each.accepted for each in pool.map(lambda x: call(x, max_new_tokens=24), inputs))


@pytest.mark.slow
def test_rows_come_and_go_and_texts_outgrow_their_span():
    model, draft, backend = compiled_pair("llama")
    prompts = tiny.unpadded(tiny.batch([500, 3, 40, 490, 9]))
    results = hf_ahsd.generate_batch(
        model,
        prompts,
        assistant_model=draft,
        profile=tiny.PROFILE,
        batch_size=3,
        compile=backend.config,
        max_new_tokens=40,
    )
    for prompt, result in zip(prompts, results, strict=True):
        plain = model.generate(**tiny.pad([prompt]), max_new_tokens=40)
        assert result.tokens == plain[0, len(prompt) :].tolist()


def test_the_planner_fills_the_padding_with_guesses():
    steep = PaddedCost.of(PassCost((1, 101), (1.0, 11.0)), slots=1).in_round(1, longest=9)
    assert steep(1) == steep(4) < steep(5) == steep(16) < steep(17) == steep(64) < steep(65)


def test_the_stand_in_refuses_what_a_cuda_graph_cannot_do():
    backend = FakeGraphs()
    with pytest.raises(AssertionError, match="writes to an input's copy"):
        torch.compile(lambda each: each.add_(1) * 2, backend=backend)(torch.ones(2))
    double = torch.compile(lambda each: each * 2, backend=backend)
    first, _ = double(torch.ones(2)), double(torch.ones(2))
    assert first.isnan().all()


@pytest.mark.slow
def test_the_server_has_compiled_all_before_its_first_request(saved_pair):
    pair, backend = load_pair(saved_pair), FakeGraphs()
    pair.draft = None
    request = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 16, "temperature": 0}

    def answers(client):
        reply = client.post("/v1/chat/completions", json=request | {"n": 2}).raise_for_status()
        return [each["message"] for each in reply.json()["choices"]]

    with serving(pair) as client:
        expected = answers(client)
    with serving(pair, warms_up=True, compile=backend.config) as client:
        graphs, replays = len(backend.graphs), backend.replays
        assert answers(client) == expected
    assert len(backend.graphs) == graphs
    assert backend.replays > replays + 4
