"""Random calls, compared with plain `generate`. AHSD_DIFFERENTIAL_CASES sets how many."""

import contextlib
import functools
import os
import random

import pytest
import torch
from transformers import DynamicCache

import hf_ahsd
from hf_ahsd.cli.export.folder import export
from hf_ahsd.executor.costs import PassMethod, estimate_cost
from tests import families, tiny
from tests.frontend.test_exceptions import Interrupted, raising_at

CASES = int(os.environ.get("AHSD_DIFFERENTIAL_CASES", 100))


@functools.cache
def model_of(kind, attention):
    return tiny.build(kind, attention=attention)


@functools.cache
def draft_of(kind, attention, quality):
    model = model_of(kind, attention)
    return {
        "none": lambda: None,
        "itself": lambda: model,
        "close": lambda: tiny.noised(model, 0.03),
        "rough": lambda: tiny.noised(model, 0.25),
        "wrong": lambda: tiny.sharpened(model, -20),
        "unrelated": lambda: tiny.build("gpt2", seed=5, vocab_size=40, max_position_embeddings=20),
        "wider": lambda: tiny.build("qwen3", seed=6, vocab_size=64),
    }[quality]()


def draw_arguments(rng, width):
    def tokens(count):
        return rng.sample(range(1, tiny.VOCABULARY), count)

    def stop_on(token):
        return [lambda ids, scores, **_: ids[:, -1] == token]

    def allowed(row, ids):
        return [t for t in range(tiny.VOCABULARY) if (t + row + len(ids) + int(ids[-1])) % 3]

    options = {
        "repetition_penalty": rng.choice([0.8, 1.3]),
        "encoder_repetition_penalty": 1.4,
        "no_repeat_ngram_size": rng.choice([2, 3]),
        "encoder_no_repeat_ngram_size": 2,
        "bad_words_ids": [tokens(1), tokens(2), tokens(2)],
        "sequence_bias": [[tokens(1), 1.5], [tokens(2), -2.0]],
        "suppress_tokens": tokens(4),
        "begin_suppress_tokens": tokens(10),
        "forced_eos_token_id": tokens(1)[0],
        "min_new_tokens": rng.randint(1, 8),
        "renormalize_logits": True,
        "prefix_allowed_tokens_fn": allowed,
        "stopping_criteria": stop_on(tokens(1)[0]),
        "num_assistant_tokens": rng.randint(1, 6),
        "logits_processor": [
            lambda ids, scores: (
                scores + (ids.sum(1, keepdim=True) % 7 == torch.arange(scores.shape[1]).to(ids))
            )
        ],
        "output_scores": True,
        "output_logits": True,
    }
    arguments = {name: value for name, value in options.items() if rng.random() < 0.15}
    arguments |= rng.choice(
        [{}] * 7
        + [{"use_cache": False}, {"cache_implementation": "static"}, {"prefill_chunk_size": 3}]
    )
    if arguments.get("forced_eos_token_id") in arguments.get("suppress_tokens", ()):
        del arguments["suppress_tokens"]  # plain `generate` refuses the two together
    new_tokens = rng.choice([1, 2, rng.randint(3, 12), rng.randint(12, 30), rng.randint(12, 30)])
    arguments |= rng.choice([{"max_new_tokens": new_tokens}, {"max_length": width + new_tokens}])
    arguments["eos_token_id"] = rng.choice([None, tokens(1)[0], tokens(3)])
    if arguments["eos_token_id"] and rng.random() < 0.1:
        arguments["exponential_decay_length_penalty"] = (3, 1.2)
    return arguments


def draw_lengths(rng):
    lengths = [
        rng.choice([1, rng.randint(2, 14), rng.randint(2, 14)])
        for _ in range(rng.choice([1, 1, 2, 3, 5]))
    ]
    if rng.random() < 0.1:
        lengths[0] = rng.randint(60, 300)  # long enough for a bucket of its own, and for chunks
    return lengths


def draw_tested_pair(rng, seed):
    kind, attention = rng.choice(list(tiny.ARCHITECTURES)), rng.choice(["eager", "sdpa"])
    quality = rng.choice(
        ["none", "itself", "close", "close", "rough", "wrong", "unrelated", "wider"]
    )
    lengths = draw_lengths(rng)
    pair = model_of(kind, attention), draft_of(kind, attention, quality)
    return *pair, tiny.batch(lengths, seed), draw_arguments(rng, max(lengths))


def draw_family(rng, seed):
    name = rng.choice(list(families.FAMILIES))
    model, draft = families.pair(name, rng.choice([0.05, 0.05, 0.2]))
    others = [None, model, model_of("llama", "sdpa"), families.pair("bloom")[0]]
    draft = rng.choice([draft] * 6 + others)
    lengths = [min(length, 40) for length in draw_lengths(rng)]
    has_images = name in families.MULTIMODAL and rng.random() < 0.6
    inputs = (families.with_images if has_images else families.inputs)(name, lengths, seed)
    width = 1 if model.config.is_encoder_decoder else inputs["input_ids"].shape[1]
    arguments = draw_arguments(rng, width)
    # Plain decoding itself cannot do these for every family.
    for each in ("cache_implementation", "prefill_chunk_size", "use_cache"):
        arguments.pop(each, None)
    if name == "whisper":
        arguments = {k: v for k, v in arguments.items() if not k.startswith("encoder_")}
        arguments["force_unique_generate_call"] = True  # or random tokens pass for timestamps
    return model, draft, inputs, arguments


@pytest.fixture(scope="module")
def routes(tmp_path_factory):
    def enabled(model, assistant_model, **arguments):
        with hf_ahsd.enable(model, assistant_model):
            return model.generate(**arguments)

    def through(folder):
        loading = {"custom_generate": str(folder), "trust_remote_code": True}
        return lambda model, **arguments: model.generate(**arguments, **loading)

    export(exported := tmp_path_factory.mktemp("exported"))
    return [hf_ahsd.generate, enabled, through(hf_ahsd.STRATEGY), through(exported)]


@pytest.mark.filterwarnings("ignore:Unfeasible length")
@pytest.mark.parametrize("seed", range(CASES))
def test_a_call_that_names_no_budget_equals_plain(seed, routes, monkeypatch):
    if seed % 4 == 2:  # half of the tested pairs run as on an accelerator
        monkeypatch.setenv("HF_AHSD_ISA", "torch")
    rng = random.Random(seed)
    model, draft, inputs, arguments = (draw_family if seed % 2 else draw_tested_pair)(rng, seed)
    inputs = tiny.on_device(inputs)
    for each in filter(None, (model, draft)):
        each.to(tiny.DEVICE)
    switches = ("siblings", "lookup", "adaptive_blocks", "block_buckets")
    config = {name: rng.random() < 0.85 for name in switches}

    settings = {"assistant_model": draft, "ahsd_config": config, "return_dict_in_generate": True}
    ours = routes[seed // 4 % len(routes)](model, **inputs, **arguments, **settings)
    plain = model.generate(**inputs, **arguments, return_dict_in_generate=True)

    assert ours.sequences.tolist() == plain.sequences.tolist()
    for name in ("scores", "logits"):
        torch.testing.assert_close(
            ours.get(name), plain.get(name), atol=2e-3, rtol=1e-3, equal_nan=True
        )


@pytest.mark.filterwarnings("ignore:Unfeasible length")
@pytest.mark.parametrize("seed", range(CASES // 10))
def test_generate_batch_with_no_budget_equals_plain(seed):
    model, draft, inputs, arguments = draw_tested_pair(random.Random(seed), seed)
    for name in ("output_scores", "output_logits", "prefix_allowed_tokens_fn"):
        arguments.pop(name, None)  # it refuses two, and numbers the rows for the third
    model, draft = model.to(tiny.DEVICE), draft and draft.to(tiny.DEVICE)
    prompts = tiny.unpadded(inputs)
    results = hf_ahsd.generate_batch(model, prompts, assistant_model=draft, **arguments)
    for prompt, result in zip(prompts, results, strict=True):
        plain = model.generate(**tiny.on_device(tiny.pad([prompt])), **arguments)
        assert result.tokens == plain[0, len(prompt) :].tolist()


@functools.cache
def large_pair():
    """No toy. The draft is the target's first layer, to which the others add little."""
    shape = {"hidden_size": 256, "intermediate_size": 1024, "initializer_range": 0.07}
    model, draft = (tiny.build(num_hidden_layers=count, **shape) for count in (8, 1))
    for layer in model.model.layers[1:]:
        layer.self_attn.o_proj.weight.data *= 0.02
        layer.mlp.down_proj.weight.data *= 0.02
    draft.load_state_dict(model.state_dict(), strict=False)
    return model, draft


@pytest.mark.filterwarnings("ignore:Unfeasible length", "ignore:AHSD did not use the draft")
@pytest.mark.skipif("AHSD_TEST_DEVICE" in os.environ, reason="these are a CPU's defaults")
@pytest.mark.parametrize("seed", range(CASES // 10))
def test_with_an_int8_draft_measured_costs_and_the_core(seed, monkeypatch):
    rng, (model, draft), methods = random.Random(seed), large_pair(), []
    for module in ("frontend.spec", "drafts.sources.models"):
        monkeypatch.setattr(
            f"hf_ahsd.{module}.estimate_cost", lambda *a: methods.append(a[1]) or estimate_cost(*a)
        )
    inputs = tiny.batch(lengths := draw_lengths(rng), seed)
    arguments = draw_arguments(rng, max(lengths))
    # Whatever was measured, fixed blocks make the draft run.
    config = {"adaptive_blocks": seed % 2 == 0}
    ours = tiny.ahsd(model, draft, inputs, 0, config, profile=None, **arguments)
    assert ours.sequences.tolist() == model.generate(**inputs, **arguments).tolist()
    stats = ours.ahsd_stats
    assert methods == [PassMethod("core"), PassMethod("core", int8_copy=True)]
    if not config["adaptive_blocks"]:
        assert stats.accepted or stats.new_tokens < 8 * len(lengths)


@pytest.mark.skipif("AHSD_TEST_DEVICE" in os.environ, reason="these are a CPU's defaults")
def test_on_this_machines_timings_a_draft_with_a_tiny_share_of_the_weights_runs():
    model = tiny.build(hidden_size=1024, intermediate_size=4096, num_hidden_layers=4)
    draft = tiny.build(num_hidden_layers=1)
    stats = tiny.ahsd(model, draft, tiny.batch([5]), profile=None, max_new_tokens=16).ahsd_stats
    assert (stats.draft_passes > 0, stats.draft_unused) == (True, None)


@pytest.mark.filterwarnings("ignore:Unfeasible length", "ignore:AHSD cannot.*lacks text")
@pytest.mark.parametrize("seed", range(CASES // 3))
def test_a_continued_cache_in_each_form_equals_plain(seed):
    """In half of the cases, an exception has ended the first turn."""
    rng = random.Random(seed)
    name = rng.choice(["olmo2", "gemma4_text", "bloom", "starcoder2", "lfm2"])
    model, draft = (each.to(tiny.DEVICE) for each in families.pair(name))
    inputs = tiny.on_device(families.inputs(name, rng.choice([[5], [5, 5], [7, 2]]), seed))
    cache, count = DynamicCache(config=model.config), rng.randint(1, 12)
    text = model.generate(**inputs, max_new_tokens=count + 3)
    stop = raising_at(count - 1, lambda ids, _: ids[:, 0] < 0)
    first = {"cache": cache, "stopping_criteria": [stop] * (seed % 2)}
    with contextlib.suppress(Interrupted):
        tiny.ahsd(model, draft, inputs, max_new_tokens=count, **first)

    mask = torch.nn.functional.pad(inputs["attention_mask"], (0, count + 3), value=1)
    turn = {"input_ids": text, "attention_mask": mask}
    expected = model.generate(**turn, max_new_tokens=9)[:, -9:]
    start = rng.choice([0, cache.get_seq_length()])
    turn["input_ids"] = text[:, start:]
    if name != "bloom" and rng.random() < 0.6:
        turn["position_ids"] = (mask.cumsum(1) - 1).clamp(min=0)[:, start:]
    if name != "lfm2" and not start and rng.random() < 0.3:
        turn["inputs_embeds"] = model.get_input_embeddings()(turn.pop("input_ids")).detach()
    ours = tiny.ahsd(model, draft, turn, max_new_tokens=9, cache=cache)
    assert torch.equal(ours.sequences[:, -9:], expected)
