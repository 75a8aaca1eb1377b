"""Samples against the target's exact probabilities, found by enumeration."""

import contextlib
import itertools
from collections import Counter
from types import SimpleNamespace

import pytest
import torch
from scipy.stats import chisquare
from transformers import (
    MinPLogitsWarper,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)
from transformers.generation.candidate_generator import AssistedCandidateGenerator

from hf_ahsd.accept import coupled, sampling
from hf_ahsd.runner.tree import ROOT
from hf_ahsd.sequence.proposal import Proposal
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


@pytest.mark.parametrize(
    ("settings", "prompts", "config"),
    [
        ({}, PROMPTS, TREES),
        ({"temperature": 0.8, "top_k": 4, "top_p": 0.9}, PROMPTS[:1], TREES),
        ({"temperature": 1.5, "top_k": 3}, PROMPTS[:1], CHAINS),
        ({"temperature": 0.8, "top_p": 0.9, "min_p": 0.1}, PROMPTS, CHAINS),
    ],
)
def test_samples_follow_the_target(model, draft, settings, prompts, config):
    outputs = sample(model, draft, prompts, 0, config, **settings)
    for at, prompt in enumerate(prompts):
        assert p_value(count(outputs, at), exact_probabilities(model, prompt, settings)) > 0.001
    assert sum(output.ahsd_stats.accepted for output in outputs) > SAMPLES / 2
    assert sum(output.ahsd_stats.corrected for output in outputs) > SAMPLES / 50


def test_under_trees_no_draft_changes_a_sample(model, draft):
    def sampled(draft, **arguments):
        torch.manual_seed(3)
        output = tiny.ahsd(
            model, draft, tiny.pad(PROMPTS), do_sample=True, max_new_tokens=40, **arguments
        )
        return output.sequences.tolist()

    assert sampled(draft) == sampled(None) == sampled(draft, logits_processor=[unchanged])


def test_block_verification_keeps_more_than_one_token_at_a_time_would():
    """The paper's example: 11/9 tokens of two, where the rule for single tokens keeps 10/9."""
    p, q, kept = torch.tensor([1 / 3, 2 / 3]), torch.tensor([2 / 3, 1 / 3]), 0
    for _ in range(3000):
        proposal, node = (
            Proposal(SimpleNamespace(generator=None, guarded=contextlib.nullcontext), [], 2),
            ROOT,
        )
        for token in torch.multinomial(q, 2, replacement=True).tolist():
            [node] = proposal.predict(node, [(token, 1.0)], distribution=q)
            proposal.pending[node] = 1.0
        proposal.scores = p.log().expand(3, -1)
        kept += len(sampling.SamplingPolicy().accept([proposal])[0]) - 1
    assert kept / 3000 == pytest.approx(11 / 9, abs=0.05)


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


@pytest.mark.parametrize("draws", [False, True])
def test_samples_follow_the_target_with_a_candidate_generator(model, draft, draws):
    generator = FixedOdds(distributions(draft, PROMPTS[:1]).log().float(), draws)
    outputs = sample(model, None, PROMPTS[:1], candidate_generator=generator)
    assert p_value(count(outputs), exact_probabilities(model, PROMPTS[0])) > 0.001
    assert sum(output.ahsd_stats.accepted for output in outputs) > SAMPLES / 5


def test_the_check_fails_for_blocks_that_forget_their_unlikely_tokens(model, draft, monkeypatch):
    monkeypatch.setattr(
        sampling, "_survivals", lambda r: torch.cat([torch.ones(1), r.clamp(max=1)])
    )
    outputs = sample(model, draft, PROMPTS[:1], 0, CHAINS)
    assert p_value(count(outputs), exact_probabilities(model, PROMPTS[0])) < 1e-6


def test_the_check_fails_for_trees_that_use_their_noise_twice(model, draft, monkeypatch):
    monkeypatch.setattr(coupled, "_position", lambda proposal, node: len(proposal.text))
    outputs = sample(model, draft, PROMPTS[:1], 0, TREES)
    assert p_value(count(outputs), exact_probabilities(model, PROMPTS[0])) < 1e-6


@pytest.mark.parametrize("trees", [False, True])
def test_a_bypassed_position_is_charged_its_total_variation(model, draft, trees, monkeypatch):
    monkeypatch.setattr("hf_ahsd.generation.rows._favours_bypass", lambda _: False)
    settings, prompt = {"temperature": 0.7, "top_k": 4}, PROMPTS[0]
    config = {"fixed_threshold": 0.0 if trees else 0.5, "adaptive_blocks": trees}
    outputs = sample(model, draft, [prompt], 0.3, config, **settings)
    rows = [row for output in outputs for row in output.ahsd_stats.rows]
    assert any(row.bypassed for row in rows)
    for tokens, trace in {tuple(t.token for t in row.trace): row.trace for row in rows}.items():
        for at, entry in enumerate(trace):
            text = [[*prompt, *tokens[:at]]]
            distance = (
                distributions(model, text, settings) - distributions(draft, text, settings)
            ).abs().sum() / 2
            assert entry.divergence == pytest.approx(
                distance.item() * (entry.origin == "bypassed"), abs=1e-4
            )
            if entry.origin == "bypassed":  # gated before temperature, and not on the drawn token
                assert entry.confidence == pytest.approx(
                    distributions(draft, text).max().item(), abs=1e-4
                )

    # What was charged bounds how far the whole output is from the target's.
    counts, chances = count(outputs), exact_probabilities(model, prompt, settings)
    distance = (
        sum(abs(counts[outcome] / SAMPLES - chance) for outcome, chance in chances.items()) / 2
    )
    sampling_noise = sum((chance / SAMPLES) ** 0.5 for chance in chances.values()) / 2
    assert distance <= sum(row.diverged for row in rows) / SAMPLES + sampling_noise


@pytest.mark.parametrize("budget", [0.02, 0.1])
def test_the_bound_holds_at_every_prefix_under_sampling(model, draft, budget):
    prompt, config = PROMPTS[0], {"fixed_threshold": 0.0}
    output = tiny.ahsd(
        model, draft, tiny.pad([prompt]), budget, config, do_sample=True, max_new_tokens=100
    )
    text, spent = output.sequences[0].tolist(), 0.0
    for n, entry in enumerate(output.ahsd_stats.trace, 1):
        if entry.origin == "bypassed":
            before = [text[: len(prompt) + n - 1]]
            spent += (
                distributions(model, before) - distributions(draft, before)
            ).abs().sum().item() / 2
        assert spent <= budget * n + 2
    assert 0 < spent == pytest.approx(output.ahsd_stats.diverged, abs=1e-3)
