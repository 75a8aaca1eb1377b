"""After any exception, the caller's cache holds only text that was sent."""

import copy
import itertools

import pytest
import torch
from transformers import DynamicCache, EncoderDecoderCache, StaticCache

from tests import families, tiny

TOKENS = 18


class Interrupted(BaseException):
    """Like KeyboardInterrupt, it is no `Exception`."""


def raising_at(count, otherwise=lambda *_: None):
    calls = itertools.count()

    def callback(*arguments, **_):
        if next(calls) == count:
            raise Interrupted
        return otherwise(*arguments)

    return callback


def interrupt(model, draft, inputs, cache, source, at, budget):
    """The new tokens that the streamer has received."""
    streamer, arguments = tiny.Recorder(), {"cache": cache, "max_new_tokens": TOKENS}
    if source == "streamer":
        streamer.put = raising_at(at + 1, streamer.put)
    elif source == "criterion":
        arguments["stopping_criteria"] = [raising_at(at, lambda ids, _: ids[:, 0] < 0)]
    elif source.endswith("processor"):
        arguments["logits_processor"] = [processor := raising_at(at, lambda _, scores: scores)]
        processor.stateless = source == "stateless processor"
    with pytest.raises(Interrupted):
        tiny.ahsd(model, draft, inputs, budget, streamer=streamer, **arguments)
    return torch.tensor(streamer.puts[1:], dtype=torch.long).view(-1, len(inputs["input_ids"])).T


def assert_next_turn_is_plains(model, inputs, sent, cache):
    ids = torch.cat([inputs["input_ids"], sent, torch.full((len(sent), 1), 7)], 1)
    mask = torch.nn.functional.pad(inputs["attention_mask"], (0, sent.shape[1] + 1), value=1)
    turn = {"input_ids": ids, "attention_mask": mask, "max_new_tokens": 1}
    turn |= {"output_logits": True, "return_dict_in_generate": True}
    reused = model.generate(**turn, cache=cache)
    torch.testing.assert_close(reused.logits, model.generate(**turn).logits, atol=2e-3, rtol=1e-3)


@pytest.mark.parametrize("name", ["olmo2", "static", "bloom", "starcoder2", "lfm2", "mamba2", "t5"])
def test_at_every_token(name):
    model, draft = families.pair("olmo2" if name == "static" else name)
    sources = "streamer", "criterion", "processor", "stateless processor"
    for at in range(TOKENS):
        source = sources[at // 2 % len(sources)]  # each meets one row, and then two
        inputs, budget = families.inputs(name, [[6], [6, 3]][at % 2]), [0, 0, 0.5][at % 3]
        cache = DynamicCache(config=model.config)
        if name == "static":
            cache = StaticCache(config=model.config, max_cache_len=40)
        if name == "t5":
            cache = EncoderDecoderCache(DynamicCache(), DynamicCache())
        sent = interrupt(model, draft, inputs, cache, source, at, budget)
        if name == "t5":  # its start token, and then what was sent
            assert cache.get_seq_length() <= 1 + sent.shape[1]
        else:
            assert_next_turn_is_plains(model, inputs, sent, cache)


@pytest.mark.parametrize("at", range(4))
@pytest.mark.parametrize("name", ["bloom", "lfm2"])
def test_in_the_middle_of_a_pass(name, at):
    model, draft = copy.deepcopy(families.pair(name))
    inputs, cache = families.inputs(name, [6]), DynamicCache(config=model.config)
    tiny.ahsd(model, draft, inputs, max_new_tokens=2)  # its trial
    layers = model.base_model.h if name == "bloom" else model.base_model.layers
    with layers[-1].register_forward_pre_hook(raising_at(at)):
        sent = interrupt(model, draft, inputs, cache, "layer", at, 0)
    assert_next_turn_is_plains(model, inputs, sent, cache)
