"""A `ConfidenceGate` among the logits processors is the engine's gate."""

import math

import pytest
import torch

import hf_ahsd
from hf_ahsd import ConfidenceGate
from tests import tiny

FULL = {"max_divergence": 1, "max_new_tokens": 40}


@pytest.fixture
def draft(model):
    return tiny.sharpened(tiny.noised(model, 0.02), 5)


def trace_with(gate, model, draft, inputs, **arguments):
    output = tiny.ahsd(model, draft, inputs, logits_processor=[gate], **FULL | arguments)
    return output.ahsd_stats.trace


def bypassed(trace):
    return [token for token in trace if token.origin == "bypassed"]


@pytest.mark.parametrize("do_sample", [False, True])
def test_its_threshold_decides_bypass(route, model, draft, inputs, do_sample):
    counts = []
    for threshold in (0.4, 0.9, 1):
        trace = route(
            model,
            **inputs,
            **FULL,
            assistant_model=draft,
            logits_processor=[ConfidenceGate(threshold)],
            ahsd_config={"trace": True},
            do_sample=do_sample,
            return_dict_in_generate=True,
        ).ahsd_stats.trace
        assert all(token.confidence >= token.threshold == threshold for token in bypassed(trace))
        counts.append(len(bypassed(trace)))
    assert counts[0] > counts[1] > counts[2] == 0


def test_an_open_gate_stays_within_the_budget(model, inputs):
    wrong = tiny.sharpened(model, -1000)
    assert not bypassed(trace_with(ConfidenceGate(0), model, wrong, inputs, max_divergence=0))
    trace = trace_with(ConfidenceGate(0), model, wrong, tiny.batch([5]), max_divergence=0.05)
    assert 0 < sum(token.divergence for token in trace) <= 0.05 * 40 + 2


def test_the_adaptive_gate_is_the_default(model, draft, inputs):
    default = tiny.ahsd(
        model, draft, inputs, 0.9, max_regret=0.5, max_new_tokens=40
    ).ahsd_stats.trace
    gate = ConfidenceGate(adaptive=True)
    for _ in range(2):  # nothing that one call learns reaches the next
        assert trace_with(gate, model, draft, inputs, max_divergence=0.9, max_regret=0.5) == default
    assert len({token.threshold for token in bypassed(default)}) > 1


def test_feedback_stays_above_a_given_threshold(model, draft, inputs):
    free, floored = (
        min(token.threshold for token in trace_with(gate, model, draft, inputs))
        for gate in (ConfidenceGate(adaptive=True), ConfidenceGate(0.99, adaptive=True))
    )
    assert free < floored == 0.99


class SureAtEvenLengths(ConfidenceGate):
    def confidence(self, input_ids, scores):
        assert scores.shape == (len(input_ids), tiny.VOCABULARY)
        return torch.full((len(input_ids),), float(input_ids.shape[1] % 2 == 0))


@pytest.mark.parametrize("adaptive", [False, True])
def test_a_subclass_supplies_the_confidence(model, draft, adaptive):
    trace = trace_with(SureAtEvenLengths(0.5, adaptive=adaptive), model, draft, tiny.batch([6]))
    places = [at for at, token in enumerate(trace) if token.origin == "bypassed"]
    assert places
    assert all(at % 2 == 0 and trace[at].confidence == 1 for at in places)

    alone = SureAtEvenLengths(0.5)
    model.generate(**tiny.batch([6]), logits_processor=[alone], max_new_tokens=3)
    assert torch.cat(alone.decisions).tolist() == [True, False, True]


def test_it_keeps_its_record_and_its_end_tokens(model, draft):
    inputs = tiny.batch([6])
    never = bypassed(trace_with(ConfidenceGate(0.4), model, draft, inputs))[0].token
    trace = trace_with(gate := ConfidenceGate(0.4, eos_token_id=never), model, draft, inputs)
    assert never not in {token.token for token in bypassed(trace)}
    assert torch.cat(gate.decisions).tolist() == [token.origin == "bypassed" for token in trace]
    expected = [math.nan if token.confidence is None else token.confidence for token in trace]
    assert torch.cat(gate.confidences).tolist() == pytest.approx(expected, nan_ok=True)


def test_it_serves_generate_batch(model, draft):
    prompts, arguments = [[1, 2], [3], [4, 5, 6]], {"assistant_model": draft, **FULL}
    for threshold in (0.4, 1):
        gates = [ConfidenceGate(threshold)]
        results = hf_ahsd.generate_batch(model, prompts, logits_processor=gates, **arguments)
        assert all(bool(result.stats.bypassed) == (threshold < 1) for result in results)


def test_mistakes_are_named(model, draft, inputs):
    class PerToken(ConfidenceGate):
        def confidence(self, input_ids, scores):
            return scores.softmax(-1)

    with pytest.raises(ValueError, match="must return one value a row"):
        trace_with(PerToken(), model, draft, inputs)
    with pytest.raises(ValueError, match="2 ConfidenceGates"):
        tiny.ahsd(model, draft, inputs, logits_processor=[ConfidenceGate(), ConfidenceGate()])
    with pytest.warns(UserWarning, match="no draft to judge"):
        trace_with(ConfidenceGate(), model, None, inputs)
    with pytest.warns(UserWarning, match="does not use `fixed_threshold`"):
        trace_with(ConfidenceGate(), model, draft, inputs, config={"fixed_threshold": 0.1})
