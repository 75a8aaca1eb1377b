"""The same promises on a CUDA device."""

import pytest
import torch

from tests import tiny

pytestmark = pytest.mark.gpu


def on_gpu(inputs):
    return {name: value.cuda() for name, value in inputs.items()}


@pytest.mark.parametrize("draft_device", ["cuda", "cpu"])
@pytest.mark.parametrize("kind", tiny.ARCHITECTURES)
def test_exact_mode_equals_plain(kind, inputs, draft_device):
    model = tiny.build(kind)
    draft = tiny.noised(model).to(draft_device)
    arguments = {"max_new_tokens": 30, "repetition_penalty": 1.2, "eos_token_id": 5}
    output = tiny.assert_equals_plain(model.cuda(), draft, on_gpu(inputs), **arguments)
    assert output.sequences.is_cuda


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_sampling_in_half_precision_is_reproducible(model, draft, inputs, dtype):
    def run():
        torch.manual_seed(1)
        pair = (model.to("cuda", dtype), draft.to("cuda", dtype))
        return tiny.ahsd(*pair, on_gpu(inputs), 0.1, do_sample=True, max_new_tokens=30)

    first = run()
    assert first.ahsd_stats.accepted > 0
    assert torch.equal(first.sequences, run().sequences)


def test_cuda_graphs_draft_as_well_as_eager_steps(model, draft, inputs):
    call = (model.cuda(), draft.cuda(), on_gpu(inputs))
    eager, graphed = (
        tiny.assert_equals_plain(*call, {"cuda_graphs": flag}, max_new_tokens=300).ahsd_stats
        for flag in (False, True)
    )
    assert graphed.accepted == pytest.approx(eager.accepted, rel=0.05)
