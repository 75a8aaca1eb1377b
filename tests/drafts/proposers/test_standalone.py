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
    matches = []

    class Watched(AHSDCandidateGenerator):
        def update_candidate_strategy(self, input_ids, scores, num_matches):
            matches.append(int(num_matches))
            super().update_candidate_strategy(input_ids, scores, num_matches)

    model._get_candidate_generator = lambda generation_config, logits_processor, **_: Watched(
        model, draft, generation_config, logits_processor
    )
    with tiny.passes_of(model) as passes:
        # The loop needs a draft to start. This one is always wrong, so it explains no match.
        decoy = tiny.sharpened(model, -1)
        output = model.generate(**inputs, assistant_model=decoy, max_new_tokens=40, **arguments)
    assert torch.equal(output, plain)
    assert len(matches) == len(passes) == 40 - sum(matches) < 30
