"""A processor that keeps state gets plain decoding's calls, and speculation goes on."""

import itertools
import threading

import pytest
import torch
from transformers import SynthIDTextWatermarkingConfig, WatermarkingConfig

import hf_ahsd
from tests import families, tiny


class Records:
    """Its effect depends on how often it has been called."""

    def __init__(self):
        self.calls = []

    def __call__(self, ids, scores):
        self.calls.append((ids.clone(), scores.clone()))
        scores[:, len(self.calls)] += 0.3
        return scores


class ForcesThird:
    calls = 0

    def __call__(self, ids, scores):
        self.calls += 1
        return scores + 99 * (torch.arange(scores.shape[1]) == 7) * (self.calls == 3)


@pytest.mark.parametrize("name", ["olmo2", "bloom", "t5"])
@pytest.mark.parametrize("lengths", [[6], [7, 2, 5]], ids=["one", "ragged"])
def test_it_sees_plains_calls_in_fewer_passes(name, lengths):
    model, draft = families.pair(name, noise=0.01)
    inputs, arguments = (
        families.inputs(name, lengths),
        {"max_new_tokens": 30, "output_scores": True},
    )
    if len(lengths) > 1:  # one row ends early
        arguments["eos_token_id"] = int(model.generate(**inputs, max_new_tokens=5)[1, -1])
    ours, theirs = Records(), Records()
    output = tiny.ahsd(model, draft, inputs, 0.5, logits_processor=[ours], **arguments)
    plain = model.generate(
        **inputs, logits_processor=[theirs], return_dict_in_generate=True, **arguments
    )

    assert torch.equal(output.sequences, plain.sequences)
    torch.testing.assert_close(ours.calls, theirs.calls, atol=2e-3, rtol=1e-3)
    torch.testing.assert_close(output.scores, plain.scores, atol=2e-3, rtol=1e-3)
    stats = output.ahsd_stats
    assert stats.target_passes < len(theirs.calls)
    assert stats.bypassed == stats.relaxed == 0


def test_it_is_not_called_after_a_stopping_criterion(model):
    processor, stop = Records(), [lambda ids, scores, **_: torch.tensor([ids.shape[1] == 9])]
    arguments = {"logits_processor": [processor], "stopping_criteria": stop, "max_new_tokens": 30}
    tiny.ahsd(model, model, tiny.batch([6]), config={"adaptive_blocks": False}, **arguments)
    assert len(processor.calls) == 3


@pytest.mark.parametrize(
    "arguments",
    [
        {"guidance_scale": 1.5},
        {"watermarking_config": WatermarkingConfig()},
        {"watermarking_config": SynthIDTextWatermarkingConfig(keys=[1, 2], ngram_len=3)},
    ],
    ids=["guidance", "green list", "synthid"],
)
def test_transformers_own(model, draft, inputs, arguments):
    output = tiny.assert_equals_plain(model, draft, inputs, max_new_tokens=20, **arguments)
    assert output.ahsd_stats.accepted > 0


@pytest.mark.parametrize("kind", ["llama", "bloom"])
@pytest.mark.parametrize(
    "given", [[ForcesThird()], lambda: [ForcesThird()]], ids=["copy", "factory"]
)
def test_each_prompt_of_a_bulk_run_gets_its_own(kind, given):
    model, prompts = tiny.build(kind, attention="eager"), tiny.unpadded(tiny.batch([3, 8, 5, 2, 6]))
    arguments = {"assistant_model": tiny.noised(model, 0.03), "batch_size": 3, "progress": False}
    results = hf_ahsd.generate_batch(
        model, prompts, logits_processor=given, max_new_tokens=12, **arguments
    )
    for prompt, result in zip(prompts, results, strict=True):
        alone = model.generate(
            **tiny.pad([prompt]), logits_processor=[ForcesThird()], max_new_tokens=12
        )
        assert result.tokens == alone[0, -12:].tolist()
        assert result.tokens[2] == 7
    assert sum(result.stats.target_passes for result in results) < 5 * 12


def test_one_that_cannot_be_copied_is_refused_with_advice(model):
    locked, seen = ForcesThird(), []
    locked.lock = threading.Lock()
    for given in ([locked], [lambda ids, scores: seen.append(ids) or scores], ForcesThird()):
        with pytest.raises(ValueError, match="a function with no arguments"):
            hf_ahsd.generate_batch(model, [[1]], logits_processor=given)


def test_a_prefix_function_that_counts_its_calls_gives_plains_tokens(route, model, draft, inputs):
    def counting():
        calls = itertools.count()
        return lambda row, text: list(range(1 + next(calls) % 7, tiny.VOCABULARY, 7))

    arguments = inputs | {"max_new_tokens": 20}
    ours = route(model, **arguments, assistant_model=draft, prefix_allowed_tokens_fn=counting())
    assert torch.equal(ours, model.generate(**arguments, prefix_allowed_tokens_fn=counting()))
