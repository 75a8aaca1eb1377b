"""`assistant_model="self"`: the target's own int8 copy drafts."""

import copy
import gc
import itertools
import weakref

import pytest
import torch

import hf_ahsd
from hf_ahsd.drafts.forward import DraftForward, kept_int8_copy
from tests import tiny
from tests.commands import run, write_rows


@pytest.mark.parametrize("kind", tiny.ARCHITECTURES)
def test_any_architecture_drafts_for_itself_and_stays_untouched(kind, inputs):
    model = tiny.build(kind)
    state, classes = copy.deepcopy(model.state_dict()), list(map(type, model.modules()))
    stats = tiny.assert_equals_plain(model, "self", inputs, max_new_tokens=40).ahsd_stats
    assert stats.acceptance_rate > 0.8
    assert stats.target_passes < 15
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert list(map(type, model.modules())) == classes
    assert all(weight.requires_grad for weight in model.parameters())


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
@pytest.mark.parametrize("do_sample", [False, True])
def test_the_prompt_is_read_once(route, kind, do_sample, monkeypatch):
    widths, forward = [], DraftForward.__call__
    monkeypatch.setattr(
        DraftForward,
        "__call__",
        lambda *a: widths.extend(len(x.places) for x in a[1]) or forward(*a),
    )
    model = tiny.build(kind).bfloat16()
    arguments = {"max_new_tokens": 30, "do_sample": do_sample, "return_dict_in_generate": True}
    output = route(model, **tiny.batch([90, 60]), assistant_model="self", **arguments)
    assert 0 < max(widths) < 30
    assert output.ahsd_stats.acceptance_rate > 0.75
    assert model.dtype == torch.bfloat16


def test_rows_that_join_later_take_their_prompts_from_the_target_too(model):
    prompts = tiny.unpadded(tiny.batch([9, 3, 14, 5, 2]))
    arguments = {"max_new_tokens": 20, "eos_token_id": [5, 6]}
    results = hf_ahsd.generate_batch(
        model, prompts, batch_size=2, assistant_model="self", max_divergence=0, **arguments
    )
    plain = [model.generate(**tiny.pad([p]), **arguments)[0, len(p) :].tolist() for p in prompts]
    assert [result.tokens for result in results] == plain
    assert min(result.stats.acceptance_rate for result in results if result.stats.accepted) > 0.6


@pytest.mark.parametrize("allowance", [2, 32])
def test_tokens_with_a_margin_bypass_within_the_bound(model, allowance):
    model, inputs = tiny.sharpened(model, 3), tiny.batch([6])
    output = tiny.ahsd(model, "self", inputs, 0.02, {"allowance": allowance}, max_new_tokens=150)
    text = output.sequences[0].tolist()
    spent = itertools.accumulate(r > 1e-4 for r in tiny.recount(model, text[:6], text[6:]))
    assert all(total <= 0.02 * n + allowance for n, total in enumerate(spent, 1))
    doubts = model(output.sequences).logits[0, 5:-1].softmax(-1).amax(-1) < 0.7
    bypassed = torch.tensor([token.origin == "bypassed" for token in output.ahsd_stats.trace])
    assert (bypassed & doubts).any()  # a margin is enough, where a probability would not be


def test_the_copy_follows_the_weights_and_dies_with_the_model():
    model = tiny.build()
    first = kept_int8_copy(model)
    assert kept_int8_copy(model) is first
    model.lm_head.weight.data.neg_()
    assert (second := weakref.ref(kept_int8_copy(model)))() is not first
    with hf_ahsd.pack_weights(model):
        tiny.assert_equals_plain(model, "self", tiny.batch([4]), max_new_tokens=9)
    third = weakref.ref(kept_int8_copy(model))
    del model
    gc.collect()
    assert second() is third() is None


def test_it_is_refused_where_it_cannot_gain(model):
    with pytest.raises(ValueError, match=r"int8 copy.*for CPU models"):
        hf_ahsd.enable(copy.deepcopy(model).to("meta"), "self")
    hf_ahsd.pack_weights(model, "int8")
    with pytest.raises(ValueError, match="quantized already"):
        tiny.ahsd(model, "self", tiny.batch([4]), max_new_tokens=3)


@pytest.mark.slow
def test_every_command_takes_it(saved_pair, tmp_path, capsys):
    options = [*saved_pair[:2], "--draft=self", "--max-new-tokens=12"]
    assert run("generate", *options, "Hi") == 0
    assert ", 0 draft passes" not in capsys.readouterr().out
    assert run("generate", *options, "--target-precision=int8", "Hi") == 2
    data = write_rows(tmp_path / "in.jsonl", [{"prompt": f"Count to {n}"} for n in range(4)])
    options += ["--data", data, "--max-divergence=0.02", "--output"]
    assert run("calibrate", *options, tmp_path / "profile.json") == 0
    assert run("eval", *options, tmp_path / "results") == 0
    assert run("export", tmp_path / "hub", "--results", tmp_path / "results") == 0
    assert "assistant_model='self'," in (tmp_path / "hub/README.md").read_text()
