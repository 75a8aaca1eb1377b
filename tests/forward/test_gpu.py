"""The same promises on an accelerator."""

import pytest
import torch

from tests import tiny

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("draft_device", [tiny.DEVICE, "cpu"], ids=["beside", "on the CPU"])
@pytest.mark.parametrize("kind", tiny.ARCHITECTURES)
def test_exact_mode_equals_plain(kind, inputs, draft_device):
    model = tiny.build(kind)
    draft = tiny.noised(model).to(draft_device)
    arguments = {"max_new_tokens": 30, "repetition_penalty": 1.2, "eos_token_id": 5}
    output = tiny.assert_equals_plain(
        model.to(tiny.DEVICE), draft, tiny.on_device(inputs), **arguments
    )
    assert output.sequences.device.type == tiny.DEVICE.type


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_sampling_in_half_precision_is_reproducible(model, draft, inputs, dtype):
    def run():
        torch.manual_seed(1)
        pair = (model.to(tiny.DEVICE, dtype), draft.to(tiny.DEVICE, dtype))
        return tiny.ahsd(*pair, tiny.on_device(inputs), 0.1, do_sample=True, max_new_tokens=30)

    first = run()
    assert first.ahsd_stats.accepted > 0
    assert torch.equal(first.sequences, run().sequences)


@pytest.mark.skipif(tiny.DEVICE.type != "cuda", reason="needs a CUDA device")
def test_cuda_graphs_draft_as_well_as_eager_steps(model, draft, inputs):
    call = (model.to(tiny.DEVICE), draft.to(tiny.DEVICE), tiny.on_device(inputs))
    eager, graphed, again = (
        tiny.assert_equals_plain(*call, {"cuda_graphs": flag}, max_new_tokens=300).ahsd_stats
        for flag in (False, True, True)
    )
    assert graphed.accepted == pytest.approx(eager.accepted, rel=0.05)
    assert again.to_dict() == graphed.to_dict()


@pytest.mark.skipif(tiny.DEVICE.type != "cuda", reason="needs a CUDA device")
def test_flash_attention_runs_natively(inputs):
    pytest.importorskip("flash_attn")
    model = tiny.build(hidden_size=128).to(tiny.DEVICE, torch.float16)
    model.set_attn_implementation("flash_attention_2")
    output = tiny.ahsd(model, model, tiny.on_device(inputs), max_new_tokens=30)
    assert output.ahsd_stats.acceptance_rate > 0.9
