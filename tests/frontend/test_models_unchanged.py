"""No route and no fallback changes either model."""

import copy
import warnings

import pytest
import torch

import hf_ahsd
from tests import families, tiny


def snapshot(model):
    modules = [
        (name, id(module), type(module), module.training, sorted(vars(module)))
        for name, module in model.named_modules()
    ]
    tensors = {
        name: value.clone() for name, value in [*model.named_parameters(), *model.named_buffers()]
    }
    return (modules, model.config.to_dict(), model.generation_config.to_dict()), tensors


def case(name):
    if name == "other tokenizer":
        ours, theirs = tiny.byte_tokenizer(), tiny.merging_tokenizer()
        pair = (tiny.build(vocab_size=len(each)) for each in (ours, theirs))
        return *pair, tiny.batch([6]) | {"tokenizer": ours, "assistant_tokenizer": theirs}
    if name == "llama":
        return tiny.build(), tiny.noised(tiny.build()), tiny.batch([6])
    inputs = (families.with_images if name in families.MULTIMODAL else families.inputs)(name, [6])
    return *copy.deepcopy(families.pair(name)), inputs


@pytest.mark.parametrize("name", ["llama", "other tokenizer", "mamba2", "gemma3", "t5", "whisper"])
def test_both_models_are_as_they_were(name):
    model, draft, inputs = case(name)
    for each in (model, draft):  # transformers itself adds to a model on these first calls
        plain = {key: value for key, value in inputs.items() if "tokenizer" not in key}
        each.generate(**plain, max_new_tokens=2, output_hidden_states=True)
    before = [snapshot(each) for each in (model, draft)]

    def enabled(**arguments):
        with hf_ahsd.enable(model):
            return model.generate(**arguments)

    routes = [
        lambda **arguments: hf_ahsd.generate(model, **arguments),
        lambda **a: model.generate(**a, custom_generate=hf_ahsd.STRATEGY, trust_remote_code=True),
        enabled,
    ]
    sampled = {"do_sample": True, "temperature": 0.9}
    assisted = {"output_hidden_states": True, "num_assistant_tokens": 2}
    for generate in routes:
        for arguments in ({}, sampled, assisted, assisted | sampled, {"num_beams": 2}):
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                generate(**inputs, **arguments, assistant_model=draft, max_new_tokens=5)
            for each, (described, tensors) in zip((model, draft), before, strict=True):
                now = snapshot(each)
                assert now[0] == described
                torch.testing.assert_close(now[1], tensors, rtol=0, atol=0)
