"""Packed weights and our float products: other kernels, the same numbers."""

import copy
import gc
import pickle
import threading
import weakref

import pytest
import torch
from transformers import AutoModelForCausalLM

import hf_ahsd
from hf_ahsd.executor.forward import selection
from hf_ahsd.executor.forward.selection import core_forward
from hf_ahsd.kernels.timings import float_products
from hf_ahsd.kernels.timings.curves import PassCost
from hf_ahsd.kernels.timings.timing import WIDTHS
from hf_ahsd.quantize import packed_layers
from hf_ahsd.support.workload import Workload
from tests import tiny
from tests.conftest import TORCHS_HANDICAP


def same_bits(a, b):
    return a.dtype == b.dtype and torch.equal(a.view(torch.uint8), b.view(torch.uint8))


def assert_same_weights(model, state):
    assert list(model.state_dict()) == list(state)
    assert all(same_bits(value, state[name]) for name, value in model.state_dict().items())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("kind", ["llama", "qwen2", "gpt2", "mixtral"])
@torch.no_grad()
def test_packing_keeps_the_logits_and_gives_the_weights_back(kind, dtype):
    inputs = tiny.batch([7, 2, 5])
    model = tiny.noised(tiny.build(kind)).to(dtype)
    state, size = copy.deepcopy(model.state_dict()), Workload.of(model).bytes
    classes, expected = [type(each) for each in model.modules()], model(**inputs).logits.float()
    with hf_ahsd.pack_weights(model):
        error = (model(**inputs).logits.float() - expected).norm() / expected.norm()
        assert error < 16 * torch.finfo(dtype).eps
        assert_same_weights(model, state)
        assert Workload.of(model).bytes == size
        assert len(packed_layers.packed_layers(model)) >= 9
    assert [type(each) for each in model.modules()] == classes
    assert_same_weights(model, state)
    assert all(weight.requires_grad for weight in model.parameters())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("largest", [1e-30, 1.0, 1e30, float("inf")])
def test_every_half_precision_number_survives_packing(dtype, largest):
    numbers = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)
    weight = torch.where(numbers.float().abs() <= largest, numbers, 0).view(256, 256)
    layer = torch.nn.Linear(256, 256, dtype=dtype)
    layer.weight.data.copy_(weight)
    hf_ahsd.pack_weights(layer).unpack()
    assert same_bits(layer.weight.detach(), weight)


def test_exact_mode_on_a_packed_target(route, model, draft, inputs):
    expected = model.generate(**inputs, max_new_tokens=20)
    with hf_ahsd.pack_weights(model), hf_ahsd.pack_weights(draft):
        found = route(model, **inputs, assistant_model=draft, max_divergence=0, max_new_tokens=20)
        assert len(packed_layers.packed_layers(model)) == 15
    assert torch.equal(found, expected)


def test_no_second_copy_is_kept():
    model = tiny.build(tie_word_embeddings=True)
    old = weakref.ref(model.model.layers[0].mlp.up_proj.weight.untyped_storage())
    hf_ahsd.pack_weights(model)
    gc.collect()
    assert old() is None
    assert model.lm_head.weight is model.model.embed_tokens.weight


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_a_packed_model_can_be_saved_copied_and_loaded(kind, tmp_path):
    model, draft = tiny.build(kind), tiny.build(kind, seed=1)
    state = copy.deepcopy(model.state_dict())
    hf_ahsd.pack_weights(model)
    model.save_pretrained(tmp_path)
    for clone in (
        AutoModelForCausalLM.from_pretrained(tmp_path),
        copy.deepcopy(model),
        pickle.loads(pickle.dumps(model)),
    ):
        assert_same_weights(clone, state)
    assert packed_layers.packed_layers(model.to("cpu"))
    model.load_state_dict(draft.state_dict())
    assert_same_weights(model, draft.state_dict())


def test_edits_and_casts_are_not_lost(model):
    hf_ahsd.pack_weights(model)
    model.lm_head.weight.data.zero_()
    assert not model(**tiny.batch([3])).logits.any()
    assert {value.dtype for value in model.double().state_dict().values()} == {torch.float64}


def test_gradients_reach_the_inputs_and_the_weights(model):
    def gradient():
        embeddings = torch.linspace(-1, 2, 64).view(1, 2, 32).requires_grad_()
        model(inputs_embeds=embeddings).logits.sum().backward()
        return embeddings.grad

    expected = gradient()
    hf_ahsd.pack_weights(model)
    torch.testing.assert_close(gradient(), expected)
    model.train().zero_grad()
    gradient()
    assert all(weight.grad.any() for weight in model.model.layers.parameters())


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


@pytest.fixture
def ours_wins_from(monkeypatch):
    """Sets the width from which our product was timed as the faster, on a model of any size."""

    def set_timings(first):
        ours = PassCost(WIDTHS, tuple(1.0 if width >= first else 4.0 for width in WIDTHS))
        monkeypatch.setattr(float_products, "own_cost", lambda *_: ours)
        monkeypatch.setattr(float_products, "stock_cost", lambda *_: PassCost((1, 2), (2.0, 2.0)))
        monkeypatch.setattr(float_products, "_FEWEST_WEIGHTS", 0)
        monkeypatch.setattr(selection, "_TORCHS_HANDICAP", TORCHS_HANDICAP)
        monkeypatch.setattr(packed_layers, "_products", packed_layers._products.__wrapped__)

    return set_timings


@pytest.mark.parametrize("first", [2, 32, 999])
def test_any_architecture_gets_our_products_where_they_were_faster(
    first, ours_wins_from, monkeypatch
):
    widths, product = [], float_products.linear
    ours_wins_from(first)
    monkeypatch.setattr(
        float_products, "linear", lambda *args: widths.append(args[0].shape[1]) or product(*args)
    )
    model, inputs = tiny.build("gpt_neox"), tiny.batch([40])
    draft = tiny.noised(model)
    output = tiny.ahsd(model.bfloat16(), draft, inputs, max_new_tokens=20, num_assistant_tokens=5)
    assert any(width >= 40 for width in widths) == (first < 999)
    assert any(width < 7 for width in widths) == (first == 2)
    assert (output.ahsd_stats.kernels == "torch") == (first == 999)
    new_tokens = output.sequences[0, 40:].tolist()
    assert max(tiny.recount(model.float(), tiny.unpadded(inputs)[0], new_tokens)) < 0.15


@pytest.mark.parametrize("first", [1, 999])
def test_the_core_leaves_a_model_to_torch_where_that_is_far_faster(model, first, ours_wins_from):
    ours_wins_from(first)
    assert (core_forward(model) is None) == (first == 999)


@pytest.mark.parametrize("when", ["timed", "used"])
def test_torchs_product_serves_if_ours_raises(when, ours_wins_from, monkeypatch, without_core):
    def broken(*_):
        raise RuntimeError("no such kernel")

    model, inputs = tiny.build().bfloat16(), tiny.batch([9])
    expected = model(**inputs).logits
    ours_wins_from(1)
    monkeypatch.setattr(float_products, "own_cost" if when == "timed" else "linear", broken)
    assert tiny.ahsd(model, None, inputs, max_new_tokens=5).sequences.shape[1] == 14
    with hf_ahsd.pack_weights(model):
        assert torch.equal(model(**inputs).logits, expected)
