"""Packed weights and widened products: other kernels, the same numbers."""

import copy
import gc
import pickle
import threading
import weakref

import pytest
import torch
from transformers import AutoModelForCausalLM

import hf_ahsd
from hf_ahsd.models import widening
from hf_ahsd.models.costs import PassCost
from hf_ahsd.models.kernel_timing import WIDTHS
from hf_ahsd.models.packed_layers import packed_layers
from hf_ahsd.models.packed_matrix import HalfMatrix, can_pack
from hf_ahsd.models.workload import Workload
from tests import tiny

pytestmark = pytest.mark.skipif(not can_pack(torch.float32), reason="needs an x86 CPU")


def same_bits(a, b):
    return a.dtype == b.dtype and torch.equal(a.view(torch.uint8), b.view(torch.uint8))


def assert_same_weights(model, state):
    assert list(model.state_dict()) == list(state)
    assert all(same_bits(value, state[name]) for name, value in model.state_dict().items())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("kind", ["llama", "qwen2", "gpt2", "mixtral"])
@torch.no_grad()
def test_packing_keeps_the_logits_and_gives_the_weights_back(kind, dtype, inputs):
    model = tiny.noised(tiny.build(kind)).to(dtype)
    state, size = copy.deepcopy(model.state_dict()), Workload.of(model).bytes
    classes, expected = [type(each) for each in model.modules()], model(**inputs).logits.float()
    with hf_ahsd.pack_weights(model):
        error = (model(**inputs).logits.float() - expected).norm() / expected.norm()
        assert error < 16 * torch.finfo(dtype).eps
        assert_same_weights(model, state)
        assert Workload.of(model).bytes == size
        assert len(packed_layers(model)) >= 9
    assert [type(each) for each in model.modules()] == classes
    assert_same_weights(model, state)
    assert all(weight.requires_grad for weight in model.parameters())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("largest", [1e-30, 1.0, 1e30, float("inf")])
def test_every_half_precision_number_survives_packing(dtype, largest):
    numbers = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)
    weight = torch.where(numbers.float().abs() <= largest, numbers, 0).view(256, 256)
    assert same_bits(HalfMatrix(weight).unpack(), weight)


def test_exact_mode_on_a_packed_target(route, model, draft, inputs):
    expected = model.generate(**inputs, max_new_tokens=20)
    with hf_ahsd.pack_weights(model), hf_ahsd.pack_weights(draft):
        found = route(model, **inputs, assistant_model=draft, max_divergence=0, max_new_tokens=20)
        assert len(packed_layers(model)) == 15
    assert torch.equal(found, expected)


def test_no_second_copy_is_kept():
    model = tiny.build(tie_word_embeddings=True)
    old = weakref.ref(model.model.layers[0].mlp.up_proj.weight)
    hf_ahsd.pack_weights(model)
    gc.collect()
    assert old() is None
    assert model.lm_head not in packed_layers(model)
    assert model.lm_head.weight is model.model.embed_tokens.weight


def test_a_packed_model_can_be_saved_copied_and_loaded(model, draft, tmp_path):
    state = copy.deepcopy(model.state_dict())
    hf_ahsd.pack_weights(model)
    model.save_pretrained(tmp_path)
    for twin in (
        AutoModelForCausalLM.from_pretrained(tmp_path),
        copy.deepcopy(model),
        pickle.loads(pickle.dumps(model)),
    ):
        assert_same_weights(twin, state)
    assert packed_layers(model.to("cpu"))
    model.load_state_dict(draft.state_dict())
    assert_same_weights(model, draft.state_dict())


def test_edits_and_casts_are_not_lost(model):
    hf_ahsd.pack_weights(model)
    model.lm_head.weight.data.zero_()
    assert not model(**tiny.batch([3])).logits.any()
    assert {value.dtype for value in model.double().state_dict().values()} == {torch.float64}


def test_gradients_reach_the_inputs_but_training_is_refused(model):
    def gradient():
        embeddings = torch.ones(1, 2, 32, requires_grad=True)
        model(inputs_embeds=embeddings).logits.sum().backward()
        return embeddings.grad

    expected = gradient()
    hf_ahsd.pack_weights(model)
    torch.testing.assert_close(gradient(), expected)
    model.train()
    with pytest.raises(RuntimeError, match="Unpack"):
        gradient()


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda model: "gpt2", "loaded model"),
        (lambda model: model.to("meta"), "CPU models"),
        (lambda model: model.double(), "nothing to pack"),
    ],
)
def test_what_cannot_be_packed_is_refused(model, change, cause):
    with pytest.raises(ValueError, match=cause):
        hf_ahsd.pack_weights(change(model))


@pytest.mark.parametrize("tokens", [4, 8, 15, 40])
@pytest.mark.parametrize("has_bias", [False, True])
@pytest.mark.parametrize("product", [widening.tokens_by_weights, widening.weights_by_tokens])
@torch.no_grad()
def test_a_widened_product_is_the_rounded_exact_one(tokens, has_bias, product, monkeypatch):
    monkeypatch.setattr(widening, "_TILE_PER_THREAD", 64)
    # Small whole numbers make every sum exact, whatever its order.
    inputs, weight, bias = (
        torch.randint(-9, 9, shape).bfloat16() for shape in ((1, tokens, 24), (203, 24), (203,))
    )
    exact = inputs.double() @ weight.double().T + (bias if has_bias else 0)
    found = widening.widened_linear(product, inputs, weight, bias if has_bias else None)
    assert same_bits(found, exact.bfloat16())


def test_packing_and_unpacking_are_safe_while_other_threads_generate(model, draft):
    inputs, found = {**tiny.batch([5]), "max_new_tokens": 30}, []
    expected = model.generate(**inputs).tolist()
    calls = [
        lambda: model.generate(**inputs),
        lambda: hf_ahsd.generate(model, **inputs, assistant_model=draft, max_divergence=0),
    ]
    threads = [
        threading.Thread(target=lambda call=call: found.extend(call().tolist() for _ in range(3)))
        for call in calls
    ]
    for thread in threads:
        thread.start()
    while any(thread.is_alive() for thread in threads):
        hf_ahsd.pack_weights(model).unpack()
    assert found == [expected] * 6


@pytest.mark.parametrize("fp32_wins_from", [3, 32, None])
def test_passes_are_widened_only_where_that_was_faster(model, draft, fp32_wins_from, monkeypatch):
    def timings(name, *_):
        wins = [name != "bfloat16" and width >= (fp32_wins_from or 999) for width in WIDTHS]
        return PassCost(WIDTHS, tuple(1.0 if each else 2.0 for each in wins))

    widths, product = [], widening.widened_linear
    monkeypatch.setattr(widening, "kernel_cost", timings)
    monkeypatch.setattr(widening, "is_toy", lambda _: False)
    monkeypatch.setattr(
        widening, "widened_linear", lambda *args: widths.append(args[1].shape[1]) or product(*args)
    )
    inputs = tiny.batch([40])
    output = tiny.ahsd(model.bfloat16(), draft, inputs, max_new_tokens=20, num_assistant_tokens=5)
    assert any(width >= 40 for width in widths) == (fp32_wins_from is not None)
    assert any(width < 16 for width in widths) == (fp32_wins_from == 3)
    new_tokens = output.sequences[0, 40:].tolist()
    assert max(tiny.recount(model.float(), tiny.unpadded(inputs)[0], new_tokens)) < 0.15
