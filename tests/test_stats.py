"""Statistics that say why a call was not faster."""

import warnings

import pytest
from transformers import pipeline

import hf_ahsd
from hf_ahsd.frontend import call
from hf_ahsd.frontend.planning import toy_models as toy_models
from hf_ahsd.frontend.planning.toy_models import NOMINAL_COSTS
from hf_ahsd.kernels.timings.curves import Costs
from tests import tiny


def test_prompt_tokens_leave_out_padding_and_a_passed_cache(model, draft):
    assert (
        tiny.ahsd(model, draft, tiny.batch([7, 2]), max_new_tokens=4).ahsd_stats.prompt_tokens == 9
    )
    first = tiny.ahsd(model, draft, tiny.batch([7]), max_new_tokens=4)
    turn = tiny.pad([[*first.sequences[0].tolist(), 5, 6]])
    second = tiny.ahsd(model, draft, turn, max_new_tokens=4, cache=first["cache"])
    assert second.ahsd_stats.prompt_tokens == 3


def test_the_acceptance_rate_follows_the_draft(model, draft):
    call = {"inputs": tiny.batch([5]), "config": {"lookup": False}, "max_new_tokens": 60}
    perfect, middling, wrong = (
        tiny.ahsd(model, each, **call).ahsd_stats.acceptance_rate
        for each in (model, tiny.noised(model, 0.3), tiny.sharpened(model, -20))
    )
    assert 1 == perfect > middling > wrong == 0


def test_each_pass_is_booked_to_its_phase(model, draft, inputs, monkeypatch):
    with tiny.passes_of(model) as target, tiny.passes_of(draft) as drafted:
        clock = type("Clock", (), {"perf_counter": lambda: 1000 * len(target) + len(drafted)})
        monkeypatch.setattr("hf_ahsd.engine.speculator.time", clock)
        stats = tiny.ahsd(model, draft, inputs, max_new_tokens=30).ahsd_stats
    assert stats.core_forward  # watching the passes has not changed their path
    assert stats.prefill_seconds == pytest.approx(1001)
    assert stats.verify_seconds == pytest.approx(1000 * (stats.target_passes - 1))
    assert stats.draft_seconds == pytest.approx(stats.draft_passes - 1)
    assert set(stats.to_dict(seconds=True)) - set(stats.to_dict()) == {
        f"{phase}_seconds" for phase in ("prefill", "draft", "verify")
    }


@pytest.mark.parametrize("bulk", [False, True])
def test_a_swapped_pair_is_explained_and_warned_of_once(model, bulk, monkeypatch):
    monkeypatch.setattr(call, "has_disturbed_timings", lambda: False)
    large = tiny.build(hidden_size=512, intermediate_size=2048, num_hidden_layers=12)
    arguments = {"assistant_model": large, "max_new_tokens": 12}
    with pytest.warns(UserWarning, match="did not use the draft.*swapped") as caught:
        if bulk:
            stats = hf_ahsd.generate_batch(model, [[1, 2]] * 5, batch_size=2, **arguments)[4].stats
        else:
            inputs = tiny.batch([4, 3])
            stats = hf_ahsd.generate(
                model, **inputs, **arguments, return_dict_in_generate=True
            ).ahsd_stats
    assert len(caught) == 1
    assert stats.draft_passes == 0
    assert "too costly" in stats.draft_unused


@pytest.mark.parametrize(
    ("was_busy", "advice"), [(False, "Int8 gains too little"), (True, "was busy")]
)
def test_the_advice_on_a_costly_copy_fits_the_case(model, was_busy, advice, monkeypatch):
    monkeypatch.setattr(call, "has_disturbed_timings", lambda: was_busy)
    monkeypatch.setattr(toy_models, "NOMINAL_COSTS", Costs(*[NOMINAL_COSTS.target] * 2))
    with pytest.warns(UserWarning, match=f"did not use the draft.*{advice}"):
        tiny.ahsd(model, "self", tiny.batch([4]), max_new_tokens=12, profile=None)


@pytest.mark.parametrize(
    ("prompt", "new_tokens", "reason"),
    [(5, 1, "no room"), (30, 9, "longer than the draft's context"), (5, 9, None)],
)
def test_other_reasons_are_given_without_a_warning(model, prompt, new_tokens, reason):
    draft = tiny.build("gpt2", max_position_embeddings=20)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "AHSD")
        stats = tiny.ahsd(model, draft, tiny.batch([prompt]), max_new_tokens=new_tokens).ahsd_stats
    assert reason in stats.draft_unused if reason else stats.draft_unused is None


def test_the_handle_keeps_the_statistics_of_a_pipelines_call():
    model = tiny.build(vocab_size=257)
    generator = pipeline("text-generation", model=model, tokenizer=tiny.byte_tokenizer())
    with hf_ahsd.enable(model, tiny.noised(model)) as handle:
        assert handle.last_stats is None
        generator("Hello", max_new_tokens=16, min_new_tokens=16, do_sample=False)
        assert (handle.last_stats.prompt_tokens, handle.last_stats.new_tokens) == (5, 16)
        with pytest.warns(UserWarning, match="AHSD cannot"):
            generator("Hello", max_new_tokens=2, num_beams=2)
    assert "beam" in handle.last_stats.fallback
