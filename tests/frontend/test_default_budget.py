"""Decoding is exact unless the caller asks for loss."""

import copy
import dataclasses

import pytest

import hf_ahsd
from tests import tiny

ARGUMENTS = {**tiny.batch([6]), "max_new_tokens": 200, "return_dict_in_generate": True}


@pytest.fixture
def confident_draft(model):
    return tiny.sharpened(tiny.noised(model, 0.02), 30)


def test_a_call_that_names_no_budget_is_exact(route, model, confident_draft):
    output = route(model, **ARGUMENTS, assistant_model=confident_draft)
    assert output.sequences.equal(model.generate(**ARGUMENTS).sequences)
    assert output.ahsd_stats.accepted > output.ahsd_stats.bypassed == 0


@pytest.mark.parametrize(
    "asking",
    [
        {"logits_processor": [hf_ahsd.ConfidenceGate(0.5)]},
        {"ahsd_config": {"fixed_threshold": 0.5}},
        {"max_regret": 1},
        {"ahsd_config": {"max_regret": 1}},
        {"profile": dataclasses.replace(tiny.PROFILE, max_divergence=0.02)},
    ],
)
def test_a_setting_that_needs_loss_asks_for_it(route, model, confident_draft, asking):
    implied, named, exact = (
        route(model, **ARGUMENTS, assistant_model=confident_draft, **asking, **budget).ahsd_stats
        for budget in ({}, {"max_divergence": 0.02}, {"max_divergence": 0})
    )
    assert implied == named
    assert implied.bypassed > exact.bypassed == 0


def test_an_allowance_without_a_budget_is_not_ignored_silently(route, model, draft):
    with pytest.warns(UserWarning, match="does not use `allowance`"):
        route(model, **ARGUMENTS, assistant_model=draft, ahsd_config={"allowance": 32})


def test_the_direct_routes_take_what_enable_has_set(model, confident_draft):
    with hf_ahsd.enable(model, confident_draft, max_divergence=0.5) as handle:
        direct = hf_ahsd.generate(model, **ARGUMENTS).ahsd_stats
        assert handle.last_stats is direct
        [bulk] = hf_ahsd.generate_batch(model, [[1, 2, 3]], max_new_tokens=200)
        without = hf_ahsd.generate(model, **ARGUMENTS, assistant_model=None).ahsd_stats
    assert min(direct.bypassed, bulk.stats.bypassed) > without.draft_passes == 0


@pytest.mark.parametrize("is_passed_on", [False, True], ids=["left alone", "as a pipeline does"])
@pytest.mark.parametrize(
    "setting",
    [
        {"max_divergence": 1.0},
        {"ahsd_config": {"max_divergence": 1.0}},
        {"profile": "missing.json"},
        {"assistant_ensemble_weight": 0.1},
    ],
    ids=lambda setting: next(iter(setting)),
)
def test_a_models_own_config_brings_no_loss_path_or_download(model, route, setting, is_passed_on):
    inputs = tiny.batch([6]) | {"max_new_tokens": 60, "return_dict_in_generate": True}
    expected = model.generate(**inputs).sequences
    inputs["assistant_model"] = tiny.sharpened(tiny.noised(model, 0.3), 20)
    vars(model.generation_config).update(setting)
    if is_passed_on:
        inputs["generation_config"] = copy.deepcopy(model.generation_config)
    with pytest.warns(UserWarning, match=f"does not take `{next(iter(setting))}` from the model"):
        ours = route(model, **inputs)
    assert ours.sequences.tolist() == expected.tolist()
    assert ours.ahsd_stats.fallback is None
