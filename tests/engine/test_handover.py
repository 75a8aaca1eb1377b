"""A text stays in its KV slot until it really reaches a length that slots cannot run."""

import pytest
import torch

import hf_ahsd
from tests import tiny
from tests.engine.test_continuous_batching import enabled, text

LONGROPE = {
    "rope_type": "longrope",
    "short_factor": [1.0] * 4,
    "long_factor": [4.0] * 4,
    "original_max_position_embeddings": 32,
    "factor": 16.0,
}


@pytest.fixture(params=["phi3", "llama"])
def model(request):
    own = {"original_max_position_embeddings": 32} if request.param == "phi3" else {}
    return tiny.build(request.param, rope_parameters=LONGROPE, **own)


def test_a_length_that_is_never_reached_costs_nothing(model):
    inputs = tiny.batch([20])
    end = int(model.generate(**inputs, max_new_tokens=3)[0, -1])
    with enabled(model, prefix_cache="1MB", continuous_batching=True) as handle:
        for _ in range(2):
            model.generate(**inputs, max_new_tokens=400, eos_token_id=end)
    assert (handle.last_stats.core_forward, handle.last_stats.prompt_tokens) == (True, 1)


@pytest.mark.parametrize("batching", [False, True])
@pytest.mark.parametrize("use_cache", [False, True])
def test_a_text_that_does_reach_it_goes_on_as_plain_does(model, draft, batching, use_cache):
    arguments = {**tiny.batch([20]), "max_new_tokens": 40, "output_logits": True}
    plain, streamer = model.generate(**arguments, return_dict_in_generate=True), tiny.Recorder()
    with enabled(model, draft, continuous_batching=batching):
        ours = model.generate(
            **arguments, use_cache=use_cache, streamer=streamer, return_dict_in_generate=True
        )
    torch.testing.assert_close(ours.logits, plain.logits, atol=2e-4, rtol=1e-4)
    assert [put[0] for put in streamer.puts[1:]] == plain.sequences[0, 20:].tolist()
    assert ours.ahsd_stats.target_passes < 35


def test_each_prompt_of_a_bulk_run_goes_on_by_itself(model):
    prompts = [text(length) for length in (5, 12, 25)]
    results = hf_ahsd.generate_batch(model, prompts, progress=False, max_new_tokens=22)
    for prompt, result in zip(prompts, results, strict=True):
        plain = model.generate(**tiny.pad([prompt]), max_new_tokens=22)
        assert result.tokens == plain[0, len(prompt) :].tolist()
