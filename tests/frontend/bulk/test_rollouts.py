"""What a training loop needs of `generate_batch`: samples, log-probabilities, and no surprises."""

import pytest
import torch

import hf_ahsd
from hf_ahsd import generate_batch
from tests import families, tiny
from tests.frontend.bulk.test_bulk import solo

pytestmark = pytest.mark.filterwarnings("ignore:AHSD cannot")

#: In KV slots, on a chain, and decoded by transformers.
PATHS = ["llama", "bloom", "openai-gpt"]
SAMPLING = {"do_sample": True, "temperature": 0.7, "top_k": 9, "max_new_tokens": 10, "seed": 1}


def build(kind):
    return tiny.build(kind, attention="sdpa" if kind == "llama" else "eager")


@pytest.mark.parametrize("kind", ["llama", "gemma3_text", "gpt2", "qwen3_5_text"])
def test_eight_samples_read_their_prompt_once_and_are_those_of_eight_calls(kind):
    model = tiny.build(kind) if kind in tiny.ARCHITECTURES else families.build(kind)
    prompts, arguments = tiny.unpadded(tiny.batch([500])), SAMPLING | {"profile": tiny.PROFILE}
    arguments["assistant_model"] = tiny.noised(model)
    results = generate_batch(model, prompts, num_return_sequences=8, **arguments)
    assert sum(each.stats.prompt_tokens for each in results) == 500
    alone = generate_batch(model, prompts * 8, batch_size=1, **arguments)
    assert [each.tokens for each in results] == [each.tokens for each in alone]
    assert len({tuple(each.tokens) for each in results}) == 8


def test_the_count_of_prompt_tokens_is_what_the_model_saw(model):
    prompts = tiny.unpadded(tiny.batch([500]))
    with tiny.passes_of(model) as passes:
        generate_batch(model, prompts, num_return_sequences=8, **SAMPLING | {"max_new_tokens": 1})
    assert sum(ids.numel() for ids in passes) == 500


@pytest.mark.parametrize("budget", [0, 0.5])
@pytest.mark.parametrize("kind", PATHS)
def test_logprobs_are_the_targets_own(kind, budget):
    model, prompts = tiny.sharpened(build(kind), 3), tiny.unpadded(tiny.batch([3, 40, 20]))
    arguments = {"assistant_model": tiny.noised(model), "max_divergence": budget, **SAMPLING}
    arguments |= {"num_return_sequences": 2, "repetition_penalty": 1.2, "eos_token_id": 5}
    results = generate_batch(model, prompts, logprobs=True, batch_size=3, **arguments)
    assert len(results) == 6
    for at, result in enumerate(results):
        logits = model(torch.tensor([prompts[at // 2] + result.tokens[:-1]])).logits[0]
        table = logits[-len(result.tokens) :].log_softmax(-1)
        expected = table[range(len(table)), result.tokens].tolist()
        assert result.logprobs == pytest.approx(expected, abs=1e-3)
    assert generate_batch(model, prompts[:1], **arguments)[0].logprobs is None


@pytest.mark.parametrize("kind", PATHS)
def test_finish_reason(kind):
    def script(number, ids):
        return [5 if len(ids) == [3, 6, 99][number] else 8]

    arguments = {"prefix_allowed_tokens_fn": script, "max_new_tokens": 5, "eos_token_id": 5}
    results = generate_batch(build(kind), [[1, 2]] * 3, **arguments)
    found = [(len(each.tokens), each.finish_reason) for each in results]
    assert found == [(2, "stop"), (5, "stop"), (5, "length")]


def test_a_stop_string_in_the_last_token_is_no_cut():
    model, tokenizer = tiny.build(vocab_size=257), tiny.byte_tokenizer()
    arguments = {"prefix_allowed_tokens_fn": lambda *_: tokenizer.encode("x"), "max_new_tokens": 3}
    for stop, reason in (("xxx", "stop"), ("xxxx", "length")):
        [result] = generate_batch(model, [[1]], stop_strings=stop, tokenizer=tokenizer, **arguments)
        assert result.finish_reason == reason


@pytest.mark.parametrize("kind", PATHS)
def test_a_bad_prompt_fails_only_its_own_result(kind):
    def picky(ids, scores):
        if (ids == 47).all(1).any():
            raise RuntimeError("not this one")
        return scores.index_fill(1, torch.tensor([47]), -torch.inf)

    model, good = build(kind), [[1, 2], [3]]
    prompts = [good[0], [], "text", [99], [1] * 30, [47], good[1]]
    with pytest.warns(UserWarning, match="5 of 7 results have an error. Prompt 1: "):
        first, *bad, last = generate_batch(
            model, prompts, max_length=9, logits_processor=lambda: [picky]
        )
    assert [first.tokens, last.tokens] == solo(model, good, max_length=9, logits_processor=[picky])
    causes = ["is empty", "not a list", "outside the vocabulary", "`max_length`", "not this one"]
    for result, cause in zip(bad, causes, strict=True):
        assert cause in result.error
        assert (result.tokens, result.finish_reason) == ([], "error")


def test_a_prompt_that_cannot_fit_in_memory_fails_alone(model):
    with hf_ahsd.enable(model, max_kv_memory="40KB"), pytest.warns(UserWarning, match="1 of 2"):
        long, short = generate_batch(model, [[1] * 400, [2]], max_new_tokens=4)
    assert "max_kv_memory" in long.error
    assert [short.tokens] == solo(model, [[2]], max_new_tokens=4)
