"""Logits processors, and the scores that come back."""

from collections import Counter

import pytest
import torch
from transformers import (
    LogitsProcessorList,
    RepetitionPenaltyLogitsProcessor,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from tests import tiny

BANNED = [[3], [9], [20, 21], [30, 5]]


def allowed(row, ids):
    return [token for token in range(1, tiny.VOCABULARY) if (token + row + len(ids)) % 4 == 0]


allowed.stateless = True
CONSTRAINTS = {
    "repetition_penalty": 1.5,
    "no_repeat_ngram_size": 2,
    "bad_words_ids": BANNED,
    "prefix_allowed_tokens_fn": allowed,
}


@pytest.mark.parametrize(
    "names", [*([name] for name in CONSTRAINTS), list(CONSTRAINTS)], ids="+".join
)
def test_constraints_equal_plain(model, draft, inputs, names):
    arguments = {name: CONSTRAINTS[name] for name in names}
    output = tiny.assert_equals_plain(model, draft, inputs, max_new_tokens=30, **arguments)
    assert output.ahsd_stats.accepted > 0


@pytest.mark.parametrize("do_sample", [False, True])
@pytest.mark.parametrize("config", [{}, {"bypass": False}], ids=["bypass", "relax"])
def test_no_forbidden_token_appears_with_the_gate_open(model, inputs, config, do_sample):
    draft = tiny.noised(model, 0.4)
    output = tiny.ahsd(
        model, draft, inputs, 1, config, max_new_tokens=30, do_sample=do_sample, **CONSTRAINTS
    )
    assert output.ahsd_stats.diverged > 0
    for row, ids in enumerate(output.sequences.tolist()):
        for at in range(inputs["input_ids"].shape[1], len(ids)):
            pair = ids[at - 1 : at + 1]
            assert ids[at] in allowed(row, ids[:at])
            assert [ids[at]] not in BANNED
            assert pair not in BANNED
            assert pair not in [ids[start : start + 2] for start in range(at - 1)]


@pytest.mark.parametrize("remove_invalid_values", [False, True])
def test_a_trie_is_never_asked_about_a_prefix_that_it_ruled_out(model, remove_invalid_values):
    prompt, answer = [5, 6, 7, 8, 9, 5], [6, 7, 1, 5, 6, 2, 3, 4]  # lookup will guess wrongly
    trie = {tuple(prompt + answer[:at]): [token] for at, token in enumerate(answer)}
    arguments = {"prefix_allowed_tokens_fn": lambda _, ids: trie[tuple(ids.tolist())]}
    arguments["remove_invalid_values"] = remove_invalid_values
    for draft in (None, tiny.noised(model)):
        tiny.assert_equals_plain(model, draft, tiny.pad([prompt]), max_new_tokens=8, **arguments)


class FavoursByRow:
    stateless = True

    def __call__(self, ids, scores):
        rows = torch.arange(len(ids))
        scores[rows, (7 * rows + ids.shape[1] + ids[:, 0] + ids[:, -1]) % tiny.VOCABULARY] += 3
        return scores


def test_a_processor_declared_stateless_sees_its_row_and_padded_prefix(model, draft, inputs):
    tiny.assert_equals_plain(
        model, draft, inputs, max_new_tokens=30, logits_processor=[FavoursByRow()]
    )


@pytest.mark.parametrize("budget", [0, 1])
def test_scores_and_logits_are_the_targets(model, inputs, budget):
    end = model.generate(**inputs, max_new_tokens=4, repetition_penalty=1.2)[0, -1].item()
    arguments = {"max_new_tokens": 20, "eos_token_id": end, "repetition_penalty": 1.2}
    arguments |= {"output_scores": True, "output_logits": True}
    ours = tiny.ahsd(model, tiny.sharpened(model, 3), inputs, budget, **arguments)
    plain = model.generate(**inputs, **arguments, return_dict_in_generate=True)
    for name in ("scores", "logits"):
        torch.testing.assert_close(ours[name], plain[name], atol=1e-4, rtol=1e-4)
    transitions = [
        model.compute_transition_scores(each.sequences, each.scores, normalize_logits=True)
        for each in (ours, plain)
    ]
    torch.testing.assert_close(*transitions, atol=1e-4, rtol=1e-4)


def test_warpers_and_penalties_run_once_a_pass_and_give_plains_scores(model, draft, monkeypatch):
    calls = Counter()
    originals = {
        kind: kind.__call__ for kind in (RepetitionPenaltyLogitsProcessor, TopPLogitsWarper)
    }

    def counted(self, ids, scores):
        calls[type(self)] += 1
        return originals[type(self)](self, ids, scores)

    for kind in originals:
        monkeypatch.setattr(kind, "__call__", counted)
    inputs = tiny.batch([6])
    settings = {"temperature": 0.8, "top_k": 9, "top_p": 0.8, "repetition_penalty": 1.3}
    arguments = {
        "do_sample": True,
        "max_new_tokens": 30,
        "output_scores": True,
        "output_logits": True,
    }
    output = tiny.ahsd(model, draft, inputs, **settings, **arguments)
    stats = output.ahsd_stats
    # On a CPU, top-p is done without the warper's sort.
    assert calls == {RepetitionPenaltyLogitsProcessor: stats.target_passes + stats.draft_passes}

    steps = [RepetitionPenaltyLogitsProcessor(1.3), TemperatureLogitsWarper(0.8)]
    plain = LogitsProcessorList([*steps, TopKLogitsWarper(9), TopPLogitsWarper(0.8)])
    for at, (logits, scores) in enumerate(zip(output.logits, output.scores, strict=True)):
        torch.testing.assert_close(scores, plain(output.sequences[:, : 6 + at], logits))
