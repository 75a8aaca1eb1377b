"""Random lossy calls, recounted token by token with the target's own forward."""

import copy
import functools
import random

import pytest
import torch
from transformers import (
    NoRepeatNGramLogitsProcessor,
    RepetitionPenaltyLogitsProcessor,
    SuppressTokensLogitsProcessor,
)

from hf_ahsd import AHSDConfig, ConfidenceGate
from tests import tiny

TOLERANCE = 1e-3


@functools.cache
def pair_of(kind, noise, sharpness):
    model = tiny.build(kind)
    return model, tiny.sharpened(tiny.noised(model, noise), sharpness)


@torch.no_grad()
def recount(model, padded_prompt, prompt, tokens, processors, seed):
    """Each token's regret. With a `seed`, the noise of a row that has it is added first."""
    logits, regrets = model(torch.tensor([prompt + tokens])).logits[:, len(prompt) - 1 : -1], []
    stream = None if seed is None else torch.Generator().manual_seed(seed)
    for at, token in enumerate(tokens):
        scores = logits[:, at]
        for processor in processors:
            scores = processor(torch.tensor([padded_prompt + tokens[:at]]), scores)
        assert scores[0, token].isfinite()
        if stream is not None:
            scores = scores - torch.empty_like(scores).exponential_(generator=stream).log()
        regrets.append((scores.max() - scores[0, token]).item())
    return regrets


@pytest.mark.parametrize("seed", range(50))
def test_every_row_keeps_every_promise(seed):
    rng = random.Random(seed)
    kind = rng.choice(["llama", "mistral", "gpt2"])
    model, draft = pair_of(kind, rng.choice([0.05, 0.15, 0.4]), rng.choice([1, 4, 50]))
    inputs = tiny.batch([rng.randint(3, 12) for _ in range(rng.choice([1, 2, 4]))], seed)
    width, do_sample = inputs["input_ids"].shape[1], rng.random() < 0.3
    budget, ends = rng.choice([0.05, 0.2, 0.5, 1]), rng.sample(range(1, 48), rng.randint(0, 2))
    config = {"allowance": rng.choice([0, 2]), "max_regret": rng.choice([None, 0.02, 10])}
    processors = [
        RepetitionPenaltyLogitsProcessor(1.3),
        NoRepeatNGramLogitsProcessor(2),
        SuppressTokensLogitsProcessor(rng.sample(range(1, 48), 5)),
    ]
    processors = rng.sample(processors, rng.randint(0, 2))
    gates = rng.choice([[], [ConfidenceGate(0)], [ConfidenceGate(0.6)]])
    arguments = {"max_new_tokens": 40, "eos_token_id": ends or None, "do_sample": do_sample}
    arguments |= {"logits_processor": processors + gates, "streamer": (streamer := tiny.Recorder())}
    if (stop := rng.choice([None, rng.randrange(1, 48)])) and ends:
        arguments["stopping_criteria"] = [lambda ids, scores, **_: ids[:, -1] == stop]
    if has_cache := rng.random() < 0.3:
        start = {name: value[:, :-1] for name, value in inputs.items()}
        first = model.generate(**start, max_new_tokens=1, return_dict_in_generate=True)
        arguments["cache"] = first["cache"]

    output = tiny.ahsd(model, draft, inputs, budget, config, seed=0, **arguments)

    assert torch.tensor(streamer.puts[1:]).T.tolist() == output.sequences[:, width:].tolist()
    max_regret = AHSDConfig(max_divergence=budget, **config).regret_budget
    rows = zip(
        output.sequences.tolist(), tiny.unpadded(inputs), output.ahsd_stats.rows, strict=True
    )
    for number, (text, prompt, stats) in enumerate(rows):
        tokens, spent, regret = text[width : width + stats.new_tokens], 0, 0
        stops = [at + 1 for at, t in enumerate(tokens) if t in ends or (ends and t == stop)]
        assert stats.new_tokens == min(stops, default=40)
        assert set(text[width + stats.new_tokens :]) <= {tiny.PAD}
        counts = recount(
            model, text[:width], prompt, tokens, processors, number if do_sample else None
        )
        for n, (entry, own_regret) in enumerate(zip(stats.trace, counts, strict=True), 1):
            is_lossy = entry.origin in ("bypassed", "relaxed")
            assert not (is_lossy and entry.token in ends)
            assert is_lossy or own_regret < TOLERANCE
            spent += (cost := is_lossy and own_regret > 1e-5)
            regret += own_regret
            assert spent <= budget * n + config["allowance"] + TOLERANCE
            if entry.origin == "relaxed" and cost:
                assert spent <= budget * n + TOLERANCE
                assert regret <= max_regret * n + TOLERANCE
        assert (stats.diverged, stats.regret) == pytest.approx((spent, regret), abs=0.01)

    if has_cache:  # what was kept of the trees must be the states of the text
        mask = torch.nn.functional.pad(inputs["attention_mask"], (0, len(text) - width), value=1)
        turn = {"input_ids": output.sequences, "attention_mask": mask, "max_new_tokens": 1}
        turn |= {"output_logits": True, "return_dict_in_generate": True}
        cached = model.generate(**turn, cache=copy.deepcopy(arguments["cache"]))
        torch.testing.assert_close(cached.logits, model.generate(**turn).logits, atol=2e-3, rtol=0)
