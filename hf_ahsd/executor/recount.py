"""Judges finished texts with the target's own forward pass, using nothing from the engine."""

import copy
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hf_ahsd.executor.prompt import decoder_input, input_device

_TOKENS_PER_PASS = 256


class Recount(NamedTuple):
    #: For each token: the target's best log-probability minus the token's.
    regrets: list[float]
    logprobs: list[float]

    @property
    def surprise(self) -> float:
        """The text's negative log-likelihood, in nats."""
        return -sum(self.logprobs)


@torch.no_grad()
def recount(model: Any, prompt: list[int], outputs: Iterable[list[int]]) -> list[Recount]:
    """The prompt is read once, and so is each distinct output."""
    texts = [tuple(output) for output in outputs]
    ids, shared = torch.tensor([prompt], device=input_device(model)), {}
    if model.config.is_encoder_decoder:
        shared["encoder_outputs"] = model.get_encoder()(input_ids=ids)
        first = model.generation_config.decoder_start_token_id
    else:
        first = prompt[-1]
        if len(prompt) > 1:
            read = model(input_ids=ids[:, :-1], use_cache=True, logits_to_keep=1)
            shared["cache"] = read.get("cache")
    if not shared.get("cache", True):  # some models have none
        found = {text: _recount_whole(model, ids, text) for text in set(texts)}
    else:
        found = {text: _recount_on(model, shared, first, text) for text in set(texts)}
    return [found[text] for text in texts]


def _recount_on(model: Any, state: dict[str, Any], first: int, output: tuple[int, ...]) -> Recount:
    ids, pieces = torch.tensor([first, *output], device=input_device(model)), []
    state = copy.deepcopy(state)
    for inputs, targets in torch.stack([ids[:-1], ids[1:]]).split(_TOKENS_PER_PASS, 1):
        result = model(**{decoder_input(model, "input_ids"): inputs[None]}, **state, use_cache=True)
        state["cache"] = result["cache"]
        pieces.append(_judge(result.logits[0], targets))
    regrets = [regret for each in pieces for regret in each.regrets]
    return Recount(regrets, [logprob for each in pieces for logprob in each.logprobs])


def _recount_whole(model: Any, prompt: Tensor, output: tuple[int, ...]) -> Recount:
    targets = prompt.new_tensor(output)
    logits = model(input_ids=torch.cat([prompt, targets[None, :-1]], 1), use_cache=False).logits
    return _judge(logits[0, -len(output) :], targets)


def _judge(logits: Tensor, targets: Tensor) -> Recount:
    log_probabilities = logits.float().log_softmax(-1)
    kept = log_probabilities.gather(1, targets[:, None].to(logits.device))[:, 0]
    return Recount((log_probabilities.amax(-1) - kept).tolist(), kept.tolist())
