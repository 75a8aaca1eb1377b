"""Heads of every format, against the loops of the code that they were fitted with."""

import itertools
import json
import shutil

import pytest
import torch
from safetensors.torch import load_file

import hf_ahsd
from hf_ahsd.drafts.proposers import block_head, draft_model, predictions
from hf_ahsd.engine import speculator
from hf_ahsd.frontend.planning import plan
from tests import tiny

FORMATS = [
    *("zlab-dflash", "zlab-dflash2", "liquid-dspark"),
    *("speculators-dflash", "speculators-dflash2", "speculators-dspark"),
    *("deepspec-dflash", "deepspec-dspark", "deepspec-dspark-gemma4"),
    *("deepspec-eagle3", "deepspec-eagle3-gemma4"),
]
ONE_OF_EACH_KIND = "zlab-dflash2", "deepspec-dspark-gemma4", "deepspec-eagle3"
FIXED = {"adaptive_blocks": False, "lookup": False, "draft_precision": "native"}


def rounds_of(model, head, prompt, monkeypatch):
    """For each round with a block: the tokens that it gained, its logits and its confidences."""
    logits, rounds, verify = [], [], speculator.Speculator._verify

    def recording(reads, read, *others):
        logits.extend(read)
        predictions.record_predictions(reads, read, *others)

    def verifying(self, bucket):
        yield from verify(self, bucket)
        [proposal] = bucket
        if logits:
            rated = torch.tensor([each.confidence for each in proposal.predictions.values()])
            rounds.append((len(proposal.row.tokens) - len(proposal.text), torch.cat(logits), rated))
            logits.clear()

    with monkeypatch.context() as patch:
        for module in (block_head, draft_model):
            patch.setattr(module, "record_predictions", recording)
        patch.setattr(speculator.Speculator, "_verify", verifying)
        inputs = tiny.pad([prompt.tolist()])
        tiny.assert_equals_plain(
            model, head, inputs, FIXED, max_new_tokens=26, num_assistant_tokens=5
        )
    return rounds


@pytest.mark.parametrize(
    ("name", "target"),
    [
        *itertools.product(FORMATS, ["core"]),
        *itertools.product(ONE_OF_EACH_KIND, ["own forward", "chain"]),
    ],
)
def test_each_round_is_the_references(samples, model, name, target, monkeypatch):
    if target == "own forward":
        monkeypatch.setenv("HF_AHSD_ISA", "torch")
    if target == "chain":
        monkeypatch.setattr(plan, "runs_in_slots", lambda *_: False)
    head = hf_ahsd.load_draft(samples / name)
    expected, all_gains = load_file(samples / name / "expected.safetensors"), []
    for number, prompt in enumerate(expected["prompts"]):
        wanted = expected[f"gains.{number}"].tolist()
        rounds = rounds_of(model, head, prompt, monkeypatch)[: len(wanted)]
        gains, logits, confidences = zip(*rounds, strict=True)
        assert list(gains) == wanted
        close = {"atol": 2e-3, "rtol": 1e-3}
        torch.testing.assert_close(torch.stack(logits), expected[f"logits.{number}"], **close)
        if "dspark" in name:
            rated = expected[f"confidences.{number}"]
            torch.testing.assert_close(torch.stack(confidences), rated, **close)
        all_gains += gains
    assert sum(all_gains) >= 3 * len(all_gains)


@pytest.mark.parametrize(
    ("name", "mistake"),
    [
        ("zlab-dflash", {"sample_from_anchor": True}),
        ("zlab-dflash", {"is_causal": False}),
        ("zlab-dflash2", {"is_causal": None}),
        ("liquid-dspark", {"rope_is_neox_style": True}),
        ("deepspec-dspark", {"target_layer_ids": [0, 2, 3]}),
        ("speculators-dflash", {"sliding_window_non_causal": True}),
        ("speculators-dflash", {"aux_hidden_state_layer_ids": [3, 5, 6]}),
    ],
    ids=str,
)
def test_the_samples_show_a_setting_that_is_misread(
    samples, model, name, mistake, tmp_path, monkeypatch
):
    file = shutil.copytree(samples / name, tmp_path / name) / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | mistake))
    expected, head = (
        load_file(samples / name / "expected.safetensors"),
        hf_ahsd.load_draft(file.parent),
    )
    _, logits, _ = rounds_of(model, head, expected["prompts"][0], monkeypatch)[0]
    wanted = expected["logits.0"][0]
    assert not torch.allclose(logits[: len(wanted)], wanted, atol=0.02)
