"""Samples against the target's exact probabilities, found by enumeration."""

import itertools
from collections import Counter
from types import SimpleNamespace

import pytest
import torch
from scipy.stats import chisquare
from transformers import (
    GenerationConfig,
    MinPLogitsWarper,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)
from transformers.generation.candidate_generator import AssistedCandidateGenerator

from hf_ahsd import AHSDCandidateGenerator
from hf_ahsd.engine.sampling.top_p import keep_top_p
from hf_ahsd.engine.sequence.noise import GumbelNoise
from tests import tiny

SIZE, LENGTH, SAMPLES = 5, 3, 1500
PROMPTS = [[1, 2, 3, 1, 2], [4]]
TREES, CHAINS = {}, {"siblings": False}
WARPERS = {
    "temperature": TemperatureLogitsWarper,
    "top_k": TopKLogitsWarper,
    "top_p": TopPLogitsWarper,
    "min_p": MinPLogitsWarper,
}


@pytest.fixture
def model():
    return tiny.build(vocab_size=SIZE)


@pytest.fixture
def draft(model):
    return tiny.noised(model, 0.4)


@torch.no_grad()
def distributions(model, texts, settings=()):
    scores = model(torch.tensor(texts)).logits[:, -1]
    for name in settings:
        scores = WARPERS[name](settings[name])(None, scores)
    return scores.double().softmax(-1)


def exact_probabilities(model, prompt, settings=()):
    chances = {(): 1.0}
    for _ in range(LENGTH):
        rows = distributions(model, [prompt + list(path) for path in chances], settings).tolist()
        chances = {
            (*path, token): chance * p
            for (path, chance), row in zip(chances.items(), rows, strict=True)
            for token, p in enumerate(row)
        }
    return chances


def sample(model, draft, prompts, budget=0, config=None, **settings):
    """Outputs of 10 rows for each prompt: in much larger batches drafting would not pay."""
    arguments = {
        "do_sample": True,
        "max_new_tokens": LENGTH,
        "num_return_sequences": 10,
        **settings,
    }
    return [
        tiny.ahsd(model, draft, tiny.pad(prompts), budget, config, **arguments)
        for _ in range(SAMPLES // 10)
    ]


def count(outputs, prompt=0):
    rows = (
        output.sequences[10 * prompt : 10 * prompt + 10, -LENGTH:].tolist() for output in outputs
    )
    return Counter(map(tuple, itertools.chain.from_iterable(rows)))


def p_value(counts, chances):
    assert all(chances[outcome] > 0 for outcome in counts)
    common = [outcome for outcome, chance in chances.items() if chance * SAMPLES >= 5]
    observed, expected = [counts[o] for o in common], [chances[o] * SAMPLES for o in common]
    if (rest := SAMPLES - sum(expected)) > 1e-3:
        observed, expected = [*observed, SAMPLES - sum(observed)], [*expected, rest]
    return chisquare(observed, expected).pvalue


def unchanged(ids, scores):
    """Not declared stateless, so it is called in order."""
    return scores


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "prompts", "config"),
    [
        ({}, PROMPTS, TREES),
        ({"temperature": 0.8, "top_k": 4, "top_p": 0.9}, PROMPTS[:1], TREES),
        ({"temperature": 0.8, "top_p": 0.9, "min_p": 0.1}, PROMPTS, CHAINS),
    ],
)
def test_samples_follow_the_target(model, draft, settings, prompts, config):
    outputs = sample(model, draft, prompts, 0, config, **settings)
    for at, prompt in enumerate(prompts):
        assert p_value(count(outputs, at), exact_probabilities(model, prompt, settings)) > 0.001
    assert sum(output.ahsd_stats.accepted for output in outputs) > SAMPLES / 2
    assert sum(output.ahsd_stats.corrected for output in outputs) > SAMPLES / 50


def test_no_draft_changes_a_sample(model, draft):
    def sampled(draft, **arguments):
        torch.manual_seed(3)
        output = tiny.ahsd(
            model, draft, tiny.pad(PROMPTS), do_sample=True, max_new_tokens=40, **arguments
        )
        return output.sequences.tolist()

    assert sampled(draft) == sampled(None) == sampled(draft, logits_processor=[unchanged])
    assert sampled(draft) == sampled(draft, config=CHAINS)


@pytest.mark.parametrize("top_p", [0.0, 0.3, 0.95, 0.9999])
@pytest.mark.parametrize("spread", [0.1, 3, 30])
def test_top_p_keeps_what_transformers_keeps(top_p, spread):
    scores = (spread * torch.randn(6, 5000)).bfloat16().float()  # with many ties
    scores[0], scores[1, 9:] = 0, -torch.inf
    ours, theirs = keep_top_p(scores, warper := TopPLogitsWarper(top_p)), warper(None, scores)
    assert ours.isfinite().any(1).all()
    assert torch.equal(ours[ours.isfinite()], scores[ours.isfinite()])
    # Either may pick any of equal scores, and rounding can move the border by one token.
    moved = ours.sort().values != theirs.sort().values
    mass = (scores.softmax(1).sort().values * moved).sum(1)
    assert ((moved.sum(1) <= 1) | (mass < 1e-5)).all()
    assert keep_top_p(torch.full((1, 300), torch.nan), warper).isnan().any()


def test_samples_follow_the_target_with_lookup_alone(model):
    outputs = sample(model, None, PROMPTS[:1])
    assert p_value(count(outputs), exact_probabilities(model, PROMPTS[0])) > 0.001
    assert sum(output.ahsd_stats.accepted for output in outputs) > 0


class FixedOdds(AssistedCandidateGenerator):
    """Offers two tokens with their logits: drawn from them, or the best of them."""

    def __init__(self, logits, draws):
        self.logits, self.assistant_kwargs = logits.expand(1, 2, -1), {}
        self.generation_config = SimpleNamespace(do_sample=draws)

    def get_candidates(self, input_ids):
        tokens = self.logits.argmax(-1)
        if self.generation_config.do_sample:
            tokens = torch.multinomial(self.logits[0].softmax(-1), 1).T
        return torch.cat([input_ids, tokens], 1), self.logits

    def update_candidate_strategy(self, *_):
        pass


@pytest.mark.slow
@pytest.mark.parametrize("draws", [False, True])
def test_samples_follow_the_target_with_a_candidate_generator(model, draft, draws):
    generator = FixedOdds(distributions(draft, PROMPTS[:1]).log().float(), draws)
    outputs = sample(model, None, PROMPTS[:1], candidate_generator=generator)
    assert p_value(count(outputs), exact_probabilities(model, PROMPTS[0])) > 0.001
    assert sum(output.ahsd_stats.accepted for output in outputs) > SAMPLES / 5


@pytest.mark.slow
def test_the_check_fails_for_noise_that_is_used_twice(model, draft, monkeypatch):
    at = GumbelNoise.at
    monkeypatch.setattr(
        GumbelNoise, "at", lambda self, _, start, like: at(self, start, start, like)
    )
    outputs = sample(model, draft, PROMPTS[:1], 0, TREES)
    assert p_value(count(outputs), exact_probabilities(model, PROMPTS[0])) < 1e-6


def test_noise_that_explains_a_draw_favours_it_and_stays_fair():
    q, p = torch.tensor([0.6, 0.3, 0.1]), torch.tensor([0.2, 0.3, 0.5])
    noise, found = GumbelNoise(torch.Generator().manual_seed(0)), Counter()
    for at, drawn in enumerate(torch.multinomial(q, SAMPLES, replacement=True).tolist()):
        noise.draw_again(at)
        noise.explain(drawn, q)
        assert (q.log() + noise.at(at, at, q)).argmax() == drawn
        found[int((p.log() + noise.at(at, at, q)).argmax())] += 1
    assert p_value(found, dict(enumerate([0.2, 0.3, 0.5]))) > 0.001


@pytest.mark.slow
def test_our_generator_gives_another_loop_fair_draws(model, draft):
    config, found = GenerationConfig(do_sample=True, max_length=8), Counter()
    generator = AHSDCandidateGenerator(model, draft, config)
    for _ in range(SAMPLES // 5):
        ids, logits = generator.get_candidates(torch.tensor(PROMPTS[:1]))
        found[int(ids[0, len(PROMPTS[0])])] += 1
    expected = logits[0, 0].double().softmax(-1) * SAMPLES / 5
    assert chisquare([found[token] for token in range(SIZE)], expected).pvalue > 0.001


@pytest.mark.slow
def test_the_divergence_bounds_the_distance_from_the_targets_samples(model, draft):
    settings, prompt = {"temperature": 0.7, "top_k": 4}, PROMPTS[0]
    outputs = sample(model, draft, [prompt], 0.3, {"fixed_threshold": 0.9}, **settings)
    rows = [row for output in outputs for row in output.ahsd_stats.rows]
    counts, chances = count(outputs), exact_probabilities(model, prompt, settings)
    distance = sum(abs(counts[each] / SAMPLES - chance) for each, chance in chances.items()) / 2
    sampling_noise = sum((chance / SAMPLES) ** 0.5 for chance in chances.values()) / 2
    changed = sum(row.diverged > 0 for row in rows) / SAMPLES
    assert changed > 0 and distance <= changed + sampling_noise
