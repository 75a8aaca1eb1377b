"""The parts that work inside transformers' own loops."""

import pytest
import torch

from hf_ahsd import AHSDCandidateGenerator, ConfidenceGate
from tests import tiny


def test_the_gate_reports_its_decisions_and_changes_nothing(model, inputs):
    plain = model.generate(
        **inputs, max_new_tokens=20, output_scores=True, return_dict_in_generate=True
    )
    confidence, tokens = torch.stack(plain.scores).softmax(-1).max(-1)
    threshold, never = confidence.median().item(), tokens.view(-1)[confidence.argmax()].item()
    gate = ConfidenceGate(threshold, eos_token_id=never)
    assert torch.equal(
        model.generate(**inputs, max_new_tokens=20, logits_processor=[gate]), plain.sequences
    )
    torch.testing.assert_close(torch.stack(gate.confidences), confidence)
    assert torch.equal(torch.stack(gate.decisions), (confidence >= threshold) & (tokens != never))


@pytest.mark.parametrize(
    "arguments", [{}, {"repetition_penalty": 1.3}, {"do_sample": True, "top_k": 1}]
)
def test_the_candidate_generator_runs_in_the_stock_assisted_loop(model, draft, arguments):
    inputs = tiny.batch([6])
    plain = model.generate(**inputs, max_new_tokens=40, **arguments)
    model._get_candidate_generator = lambda generation_config, logits_processor, **_: (
        AHSDCandidateGenerator(model, draft, generation_config, logits_processor)
    )
    with tiny.passes_of(model) as passes:
        output = model.generate(**inputs, assistant_model=draft, max_new_tokens=40, **arguments)
    assert torch.equal(output, plain)
    assert len(passes) < 30
