"""`candidate_generator=` as the source of drafts."""

import threading

import pytest
import torch
from transformers import GenerationConfig
from transformers.generation.candidate_generator import (
    AssistedCandidateGenerator,
    CandidateGenerator,
    PromptLookupCandidateGenerator,
)

import hf_ahsd
from hf_ahsd import AHSDCandidateGenerator
from tests import tiny


class Oracle(CandidateGenerator):
    """Proposes the model's next two tokens, then a wrong one. It follows a single text."""

    def __init__(self, model):
        self.model, self.text, self.matches = model, [], []

    def get_candidates(self, input_ids, **_):
        assert input_ids[0, : len(self.text)].tolist() == self.text
        for wrong in (0, 0, 1):
            token = self.model(input_ids).logits[:, -1:].argmax(-1)
            input_ids = torch.cat([input_ids, (token + wrong) % tiny.VOCABULARY], 1)
        return input_ids, None

    def update_candidate_strategy(self, input_ids, scores, num_matches):
        assert (len(scores), scores.shape[2]) == (1, tiny.VOCABULARY)
        self.text = input_ids[0].tolist()
        self.matches.append(int(num_matches))


def stock_assistant(draft, **settings):
    config = GenerationConfig(max_length=100, pad_token_id=tiny.PAD, **settings)
    ids = tiny.batch([3])["input_ids"]
    return AssistedCandidateGenerator(ids, draft, config, {"attention_mask": torch.ones_like(ids)})


def generate(model, generator, inputs, max_divergence=0, **arguments):
    arguments = {"max_new_tokens": 30, "candidate_generator": generator} | arguments
    return tiny.ahsd(model, None, inputs, max_divergence, **arguments)


def test_any_generator_drafts_through_every_route(route, model, inputs):
    oracle, arguments = Oracle(model), {**inputs, "max_new_tokens": 30}
    output = route(model, **arguments, candidate_generator=oracle, return_dict_in_generate=True)
    assert torch.equal(output.sequences, model.generate(**arguments))
    assert oracle.matches == [2] * 10
    assert [row.target_passes for row in output.ahsd_stats.rows] == [10] * len(output.sequences)


def test_each_prompt_of_a_bulk_run_gets_a_generator_of_its_own(model):
    prompts = tiny.unpadded(tiny.batch([4, 2, 7, 3, 5]))
    results = hf_ahsd.generate_batch(
        model, prompts, batch_size=2, candidate_generator=Oracle(model), max_new_tokens=9
    )
    for prompt, result in zip(prompts, results, strict=True):
        assert (
            result.tokens == model.generate(**tiny.pad([prompt]), max_new_tokens=9)[0, -9:].tolist()
        )
        assert result.stats.target_passes == 3


@pytest.mark.parametrize("kind", ["assistant", "lookup"])
def test_transformers_own_generators_serve_call_after_call(model, draft, inputs, kind):
    lookup = PromptLookupCandidateGenerator(num_output_tokens=4, max_length=200)
    generator = stock_assistant(draft) if kind == "assistant" else lookup
    calls = [{**each, "max_new_tokens": 60} for each in (inputs, tiny.batch([11], seed=1))]
    expected, accepted = [model.generate(**call) for call in calls], 0
    with hf_ahsd.enable(model, candidate_generator=generator, max_divergence=0) as handle:
        for call, plain in zip(calls, expected, strict=True):
            assert torch.equal(model.generate(**call), plain)
            accepted += handle.last_stats.accepted
    assert accepted > (40 if kind == "assistant" else 0)


def test_a_generators_logits_reach_the_gate_but_never_past_a_constraint(model, inputs):
    generator = stock_assistant(tiny.sharpened(model, 20))
    assert generate(model, generator, inputs, 0.5).ahsd_stats.bypassed > 0
    even = list(range(0, tiny.VOCABULARY, 2))
    output = generate(model, generator, inputs, 1, suppress_tokens=even)
    assert (output.sequences[:, -30:] % 2 == 1).all()


@pytest.mark.parametrize("do_sample", [False, True])
def test_our_generator_runs_the_whole_method(route, model, inputs, do_sample):
    draft = tiny.sharpened(tiny.noised(model, 0.05), 5)

    def stats(**source):
        torch.manual_seed(0)
        arguments = {"max_divergence": 0.5, "max_new_tokens": 40, "do_sample": do_sample}
        arguments |= {"ahsd_config": {"trace": True}, "return_dict_in_generate": True}
        return route(model, **inputs, **source, **arguments).ahsd_stats

    ours = stats(candidate_generator=AHSDCandidateGenerator(model, draft))
    assert ours == stats(assistant_model=draft)
    assert ours.relaxed > 0


def test_a_calls_source_of_drafts_wins_over_enable(model, draft):
    with hf_ahsd.enable(model, draft), tiny.passes_of(draft) as drafted:
        model.generate(**tiny.batch([4]), candidate_generator=Oracle(model), max_new_tokens=6)
    assert not drafted


def test_a_fallback_keeps_the_generator(route):
    model, inputs = tiny.build(attention="eager"), tiny.batch([5])
    oracle, arguments = Oracle(model), {**inputs, "max_new_tokens": 12, "output_attentions": True}
    with pytest.warns(UserWarning, match="output_attentions.*assisted generation"):
        output = route(model, **arguments, candidate_generator=oracle)
    assert torch.equal(output, model.generate(**arguments))
    assert oracle.matches == [2] * 4
    assert "_get_candidate_generator" not in vars(model)


def test_candidates_past_the_vocabulary_or_the_limit_are_dropped(model):
    oracle, inputs = Oracle(model), tiny.batch([5])
    oracle.get_candidates = lambda ids: (torch.cat([ids, ids, ids * 0 + 999], 1), None)
    output = generate(model, oracle, inputs, max_new_tokens=4)
    assert torch.equal(output.sequences, model.generate(**inputs, max_new_tokens=4))


def test_mistakes_are_named(model, draft):
    oracle = Oracle(model)
    for bad in ("lookup", Oracle):
        with pytest.raises(ValueError, match="must be a CandidateGenerator"):
            generate(model, bad, tiny.batch([5]))
    with pytest.raises(ValueError, match="not both"):
        hf_ahsd.enable(model, draft, candidate_generator=oracle)
    oracle.lock = threading.Lock()
    with pytest.raises(ValueError, match="cannot be copied"):
        generate(model, oracle, tiny.batch([5, 2]))
    oracle.get_candidates = lambda ids: (ids[:, -1:], None)
    with pytest.raises(ValueError, match="with its candidates appended"):
        generate(model, oracle, tiny.batch([5]))
