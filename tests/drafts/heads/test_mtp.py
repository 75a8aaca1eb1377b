"""Qwen3.5's own head, against the MTP layers that transformers has for other families."""

import copy

import pytest
import torch
from huggingface_hub import constants
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, DynamicCache
from transformers.modeling_layers import MtpModel

import hf_ahsd
from hf_ahsd.drafts.auto import candidates
from hf_ahsd.drafts.auto import chooser as choice
from hf_ahsd.drafts.heads.runner import HeadRunner, SteppedForward
from hf_ahsd.executor.costs import PassMethod
from hf_ahsd.executor.forward.selection import best_forward
from hf_ahsd.executor.runners.base import ForwardRequest
from hf_ahsd.executor.runners.slots import SlotRunner
from hf_ahsd.executor.tree import DraftTree
from hf_ahsd.kernels.cache_specs import Features
from tests import tiny
from tests.commands import read_rows, run, write_rows
from tests.executor.forward.test_core_forward import build

NORMS = ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden")


def save_with_head(model, folder):
    """As Qwen does: a layer with attention, three norms and a projection, all under `mtp.`."""
    model.save_pretrained(folder)
    weights, generator = load_file(folder / "model.safetensors"), torch.Generator().manual_seed(0)
    head = {f"{name}.weight": 0.2 * torch.randn(32, generator=generator) for name in NORMS}
    head["fc.weight"] = 0.2 * torch.randn(32, 64, generator=generator)
    for key, value in weights.items():
        if ".layers.1." in key:
            head["layers.0." + key.partition(".layers.1.")[2]] = value.clone()
    weights |= {f"mtp.{key}": value for key, value in head.items()}
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return AutoModelForCausalLM.from_pretrained(folder)


@pytest.fixture(params=["qwen3_5_text", "qwen3_5_moe_text"])
def model(request, tmp_path):
    return save_with_head(build(request.param), tmp_path)


def transformers_logits(model, text, guesses):
    """After the text and after each guess, with the layer's own output as its next input."""
    model = copy.deepcopy(model)
    model.config.num_mtp_layers, model.config.mtp_layer_types = 1, ["full_attention"]
    theirs = MtpModel.from_pretrained(model)
    ids, hidden = torch.tensor([text[1:]]), model.model(torch.tensor([text[:-1]]))[0]
    logits = []
    for guess in [*guesses, 0]:
        positions = torch.arange(ids.shape[1])[None]
        last = theirs.forward_layer(0, hidden, positions, DynamicCache(), input_ids=ids)[:, -1:]
        logits.append(model.lm_head(last)[0, 0])
        ids, hidden = torch.cat([ids, torch.tensor([[guess]])], 1), torch.cat([hidden, last], 1)
    return torch.stack(logits)


@torch.no_grad()
def test_three_steps_give_transformers_logits(model):
    head, [text] = (
        hf_ahsd.MtpDraft.from_pretrained(model.name_or_path),
        tiny.unpadded(tiny.batch([20])),
    )
    target = SlotRunner(best_forward(model), 1, Features(head.feature_layers(model), 32))
    target.forward([ForwardRequest(0, text[:-1])])
    runner, tree = (
        HeadRunner(SteppedForward(head, PassMethod("lean"), model, target.cache), 1),
        DraftTree(),
    )
    steps = [[], *([node] for node in tree.add_chain([7, 8]))]
    ours = torch.cat([runner.forward([ForwardRequest(0, text, tree, nodes)])[0] for nodes in steps])
    torch.testing.assert_close(ours, transformers_logits(model, text, [7, 8]), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("precision", ["native", "int8"])
def test_use_mtp_drafts_with_it(model, precision):
    inputs, config = tiny.batch([9, 4]), {"adaptive_blocks": False, "draft_precision": precision}
    ours = tiny.ahsd(model, None, inputs, 0, config, use_mtp=True, max_new_tokens=16)
    assert torch.equal(ours.sequences, model.generate(**inputs, max_new_tokens=16))
    assert ours.ahsd_stats.draft_passes and ours.ahsd_stats.core_forward


def test_the_commands_and_the_card_take_it(tmp_path):
    model = build("qwen3_5_text")
    model.resize_token_embeddings(257, mean_resizing=False)
    save_with_head(model, folder := tmp_path / "model")
    tiny.byte_tokenizer().save_pretrained(folder)
    data = write_rows(tmp_path / "in.jsonl", [{"prompt": f"Count to {n}"} for n in range(2)])
    options = ["--model", folder, "--draft=mtp", "--data", data, "--max-new-tokens=12"]
    assert (
        run("generate", *options, "--target-precision=int8", "--output", tmp_path / "o.jsonl") == 0
    )
    assert all(row["stats"]["core_forward"] for row in read_rows(tmp_path / "o.jsonl"))
    assert run("eval", *options, "--output", tmp_path / "evaluation") == 0
    assert run("export", tmp_path / "hub", "--results", tmp_path / "evaluation/results.json") == 0
    assert "hf_ahsd.MtpDraft.from_pretrained('model'" in (tmp_path / "hub/README.md").read_text()


def test_what_is_no_such_head_is_refused(model, tmp_path):
    with pytest.raises(ValueError, match="another model's: its model_type"):
        hf_ahsd.enable(tiny.build(), hf_ahsd.MtpDraft.from_pretrained(tmp_path))
    for other, cause in ((model, "has no `mtp"), (tiny.build(), "is a llama")):
        other.save_pretrained(tmp_path / "other")
        with pytest.raises(ValueError, match=cause):
            hf_ahsd.MtpDraft.from_pretrained(tmp_path / "other")


def test_auto_takes_it_in_slots_and_beside_a_chain(model, monkeypatch):
    head = candidates.Candidate("mtp", candidates.OWN_HEAD, 2.0)
    assert "mtp" in [each.name for each in candidates.list_candidates(model)]
    monkeypatch.setattr(choice, "list_candidates", lambda *_: [head])
    inputs = tiny.batch([6])
    stats = tiny.assert_equals_plain(model, "auto", inputs, max_new_tokens=9).ahsd_stats
    assert stats.draft_passes > 0
    inputs["attention_mask"][0, 2] = 0  # a gap, which recurrent layers in slots cannot skip
    stats = tiny.assert_equals_plain(model, "auto", inputs, max_new_tokens=9).ahsd_stats
    assert stats.fallback is None and stats.draft_passes > 0


@pytest.mark.parametrize("way", ["revision", "cache_dir", "int8 folder"])
def test_the_head_is_found_however_the_model_was_loaded(way, tmp_path, monkeypatch):
    repository, commit = tmp_path / "models--owner--name", "a" * 40
    save_with_head(build("qwen3_5_text"), repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs" / "v2").write_text(commit)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(
        constants, "HF_HUB_CACHE", str(tmp_path / ("" if way == "revision" else "x"))
    )
    model = AutoModelForCausalLM.from_pretrained("owner/name", revision="v2", cache_dir=tmp_path)
    if way == "int8 folder":
        hf_ahsd.pack_weights(model, "int8")
        model.save_pretrained(tmp_path / "int8")
        model = AutoModelForCausalLM.from_pretrained(tmp_path / "int8")
    ours = tiny.ahsd(model, None, tiny.batch([9]), use_mtp=True, max_new_tokens=8)
    assert ours.ahsd_stats.draft_passes > 0
