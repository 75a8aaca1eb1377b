"""Judges finished texts with the target's own forward pass, using nothing from the engine."""

import copy
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch

from hf_ahsd.models.compat import CACHE_ARGUMENT

_TOKENS_PER_PASS = 256


class Recount(NamedTuple):
    #: For each token: the target's best log-probability minus the token's.
    regrets: list[float]
    #: The text's negative log-likelihood, in nats.
    surprise: float


@torch.no_grad()
def recount(model: Any, prompt: list[int], outputs: Iterable[list[int]]) -> list[Recount]:
    """The prompt is read once, and so is each distinct output."""
    shared = None
    if len(prompt) > 1:
        ids = torch.tensor([prompt[:-1]], device=model.device)
        shared = model(input_ids=ids, use_cache=True, logits_to_keep=1)[CACHE_ARGUMENT]
    texts = [tuple(output) for output in outputs]
    found = {
        text: _recount_one(model, copy.deepcopy(shared), prompt[-1], text) for text in set(texts)
    }
    return [found[text] for text in texts]


def _recount_one(model: Any, cache: Any, last_of_prompt: int, output: tuple[int, ...]) -> Recount:
    ids = torch.tensor([last_of_prompt, *output], device=model.device)
    regrets, surprise = [], 0.0
    for inputs, targets in zip(
        ids[:-1].split(_TOKENS_PER_PASS), ids[1:].split(_TOKENS_PER_PASS), strict=True
    ):
        result = model(input_ids=inputs[None], use_cache=True, **{CACHE_ARGUMENT: cache})
        cache, log_probabilities = result[CACHE_ARGUMENT], result.logits[0].float().log_softmax(-1)
        kept = log_probabilities.gather(1, targets[:, None])[:, 0]
        regrets += (log_probabilities.amax(-1) - kept).tolist()
        surprise -= kept.sum().item()
    return Recount(regrets, surprise)
