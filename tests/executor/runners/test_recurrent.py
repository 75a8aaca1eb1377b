"""Recurrent layers on the core, whose states cannot step back: prefixes, caches and limits."""

from functools import partial

import pytest
import torch

from hf_ahsd.executor.forward.core import CoreForward
from hf_ahsd.executor.model.info import model_info
from hf_ahsd.executor.runners.slots import SlotRunner
from tests import families, tiny
from tests.engine.test_continuous_batching import enabled, queued, text
from tests.engine.test_memory import read
from tests.executor.forward.test_core_forward import build


@pytest.fixture(params=["qwen3_5_text", "lfm2"])
def model(request):
    return build(request.param)


def answer(model, prompt, **arguments):
    arguments = {"max_new_tokens": 12, "output_logits": True, "use_cache": False} | arguments
    return model.generate(**tiny.pad([prompt]), return_dict_in_generate=True, **arguments)


def test_the_configuration_tells_what_the_layers_keep(model):
    layout = CoreForward(model).new_cache(1, None).slot(0).blocks.layout
    assert layout.recurrent.layers == model_info(model).recurrent


def test_later_prompts_start_from_checkpoints_with_the_same_bits(model):
    system, first = text(150), text(150) + text(40, seed=1)
    with enabled(model):
        reply = answer(model, first).sequences[0].tolist()
    #: Each with the tokens that it has to read.
    turns = [
        (first, 190),
        (first, 1),
        ([*reply, 3, 4], 3),
        ([*first[:-4], 47, 47, 47], 8),  # as when a template drops the start of some reasoning
        ([*system, *[47] * 20], 170),
        ([*system, *[46] * 20], 20),
    ]
    with enabled(model):
        cold = [answer(model, prompt) for prompt, _ in turns]
    with enabled(model, tiny.noised(model), prefix_cache="10MB"):
        warm = [answer(model, prompt) for prompt, _ in turns]
    assert [each.ahsd_stats.prompt_tokens for each in warm] == [count for _, count in turns]
    for ours, expected in zip(warm, cold, strict=True):
        assert torch.equal(torch.stack(ours.logits), torch.stack(expected.logits))


def test_rows_read_a_common_prefix_once(model):
    inputs = tiny.pad([[*text(100), row, 1] for row in range(3, 7)])
    stats = tiny.assert_equals_plain(model, None, inputs, max_new_tokens=8).ahsd_stats
    assert stats.prompt_tokens == 100 + 4 * 2


def test_a_text_that_is_taken_back_is_read_again(model):
    runner, alone = (SlotRunner(CoreForward(model), 1) for _ in range(2))
    read(runner, 0, text(60))
    runner.commit_accepted([(0, text(30))])
    assert torch.equal(read(runner, 0, text(30)), read(alone, 0, text(30)))


@pytest.mark.parametrize("precision", ["float32", "bfloat16", "int8"])
def test_states_survive_an_export(precision):
    runner = SlotRunner(CoreForward(build("qwen3_5_text", precision)), 2)
    read(runner, 0, text(50))
    runner.cache.load(1, runner.cache.export(0))
    assert torch.equal(read(runner, 0, text(51)), read(runner, 1, text(51)))


def test_the_returned_cache_is_plains(model):
    inputs = tiny.batch([9, 5]) | {"max_new_tokens": 10}
    ours = tiny.ahsd(model, tiny.noised(model), inputs)["cache"]
    plain = model.generate(**inputs, return_dict_in_generate=True)["cache"]
    for name in ("conv_states", "recurrent_states", "cumulative_length_linear"):
        found, expected = (getattr(each.layers[0], name) for each in (ours, plain))
        torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


def test_another_models_states_are_refused():
    other = tiny.build("qwen3_5_text", num_key_value_heads=2, **families.QWEN3_5)
    cache = other.generate(**tiny.batch([5]), max_new_tokens=1, return_dict_in_generate=True)[
        "cache"
    ]
    with pytest.raises(ValueError, match="another model's: its states differ"):
        tiny.ahsd(build("qwen3_5_text"), None, tiny.batch([9]), max_new_tokens=2, cache=cache)


def test_calls_share_passes_and_wait_for_memory(model):
    calls = [partial(answer, model, text(20, at), max_new_tokens=150) for at in range(4)]
    with enabled(model, continuous_batching=True, max_kv_memory="250KB") as handle:
        with queued(handle, calls) as futures:
            together = [each.result().sequences for each in futures]
        assert all(
            torch.equal(ours, c().sequences) for ours, c in zip(together, calls, strict=True)
        )
