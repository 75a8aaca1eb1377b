"""The engine's one kind of request, made without `generate`."""

import pytest
import torch

import hf_ahsd
from hf_ahsd.engine.driver import Driver
from hf_ahsd.engine.params import RowInput, SamplingParams
from hf_ahsd.engine.request import Request
from hf_ahsd.executor.logprobs import listed
from hf_ahsd.frontend.call import Call
from hf_ahsd.frontend.routes.entry import stock_generate
from hf_ahsd.frontend.spec import spec_for
from tests import tiny


def spec_of(model, draft, defaults=None, **arguments):
    arguments |= {**tiny.batch([3]), "assistant_model": draft, "max_new_tokens": 1}
    call = Call(model, stock_generate(model), arguments, defaults)
    return spec_for(call.plan(call.intercept({}, lambda prompt: prompt)), slots=4)


def test_sampling_parameters_give_the_tokens_of_generates_arguments(model, draft):
    shaping = {"do_sample": True, "temperature": 1.4, "top_k": 20, "top_p": 0.8, "min_p": 0.05}
    inputs = tiny.batch([6])
    expected = tiny.ahsd(model, draft, inputs, seed=0, max_new_tokens=30, **shaping).sequences
    sampling = SamplingParams(max_new_tokens=30, **shaping)
    request = Request(spec_of(model, draft), [RowInput(*tiny.unpadded(inputs))], sampling)
    outputs = Driver().stream([request])
    assert [token for each in outputs for [token] in each.columns] == expected[0, 6:].tolist()


@pytest.mark.parametrize("new_tokens", [0, 5])
@pytest.mark.parametrize("core", ["", "torch"], ids=["core", "torch"])
@torch.no_grad()
def test_prompts_are_scored_as_they_are_read(model, draft, new_tokens, core, monkeypatch):
    monkeypatch.setenv("HF_AHSD_ISA", core)
    [long, short] = tiny.unpadded(tiny.batch([130, 2]))
    prompts = [long, short, long, long[:70]]  # none may start from another's states
    sampling = SamplingParams(
        max_new_tokens=new_tokens, logprobs=True, prompt_logprobs=True, top_logprobs=2
    )
    spec = spec_of(model, draft, prefill_chunk_size=50)
    requests = [Request(spec, [RowInput(prompt)], sampling) for prompt in prompts]
    with tiny.passes_of(model) as passes:
        assert not any(each.error for each in Driver().stream(requests, at_once=4))
    assert len(passes) <= 9 + 4 * new_tokens
    for [row] in (request.rows for request in requests):
        table = model(torch.tensor([row.tokens[:-1]])).logits[0].log_softmax(-1)
        found = listed(row.prompt_logprobs + row.logprobs)
        expected = table[range(len(table)), row.tokens[1:]].tolist()
        assert row.new_tokens == new_tokens
        assert [each.value for each in found] == pytest.approx(expected, abs=1e-3)
        assert [each.best[0][0] for each in found] == table.argmax(-1).tolist()


def test_specs_are_equal_unless_something_that_is_built_differs(model, draft):
    with hf_ahsd.enable(model) as handle:
        usual = spec_of(model, draft, handle.defaults)
        assert usual == spec_of(model, draft, handle.defaults, max_divergence=0.1, do_sample=True)
        for change in ({"num_assistant_tokens": 3}, {"ahsd_config": {"lookup": False}}):
            assert usual != spec_of(model, draft, handle.defaults, **change)
        assert usual != spec_of(model, tiny.noised(model), handle.defaults)
    assert spec_of(model, draft) != spec_of(model, draft)  # each is bound to its call
