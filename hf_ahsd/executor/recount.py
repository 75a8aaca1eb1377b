"""Judges finished texts with the target's own forward pass, using nothing from the engine."""

import copy
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedModel

from hf_ahsd.executor.logprobs import Logprobs, TokenLogprob, listed
from hf_ahsd.executor.prompt import decoder_input, input_device
from hf_ahsd.support.aliases import Keywords

_TOKENS_PER_PASS = 256


class Recount(NamedTuple):
    #: For each token: the target's best log-probability minus the token's.
    regrets: list[float]
    logprobs: list[TokenLogprob]

    @property
    def surprise(self) -> float:
        """The text's negative log-likelihood, in nats."""
        return -sum(each.value for each in self.logprobs)


@torch.no_grad()
def recount(
    model: PreTrainedModel, prompt: list[int], outputs: Iterable[list[int]], top: int = 0
) -> list[Recount]:
    """Reads the prompt once, and each distinct output once, with the `top` tokens of each place."""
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
        found = {text: _recount_whole(model, ids, text, top) for text in set(texts)}
    else:
        found = {text: _recount_on(model, shared, first, text, top) for text in set(texts)}
    return [found[text] for text in texts]


def _recount_on(
    model: PreTrainedModel, state: Keywords, first: int, output: tuple[int, ...], top: int
) -> Recount:
    ids, pieces = torch.tensor([first, *output], device=input_device(model)), []
    state = copy.deepcopy(state)
    for inputs, targets in torch.stack([ids[:-1], ids[1:]]).split(_TOKENS_PER_PASS, 1):
        result = model(**{decoder_input(model, "input_ids"): inputs[None]}, **state, use_cache=True)
        state["cache"] = result["cache"]
        pieces.append(_judge(result.logits[0], targets, top))
    regrets = [regret for each in pieces for regret in each.regrets]
    return Recount(regrets, [logprob for each in pieces for logprob in each.logprobs])


def _recount_whole(
    model: PreTrainedModel, prompt: Tensor, output: tuple[int, ...], top: int
) -> Recount:
    targets = prompt.new_tensor(output)
    logits = model(input_ids=torch.cat([prompt, targets[None, :-1]], 1), use_cache=False).logits
    return _judge(logits[0, -len(output) :], targets, top)


def _judge(logits: Tensor, targets: Tensor, top: int) -> Recount:
    tokens = targets.tolist()
    best = logits.amax(-1).float()
    kept = logits.gather(1, targets[:, None].to(logits.device))[:, 0].float()
    return Recount((best - kept).tolist(), listed([Logprobs.of(logits, tokens, top)]))
