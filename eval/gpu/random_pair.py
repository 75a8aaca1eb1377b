"""Targets and drafts of real shapes, with random weights arranged so that the two mostly agree."""

import math
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, LlamaConfig

_FIELDS = (
    "vocab_size",
    "num_hidden_layers",
    "hidden_size",
    "intermediate_size",
    "num_attention_heads",
    "num_key_value_heads",
)
#: The target's shape and the draft's.
SHAPES = {
    "tiny": ((512, 2, 64, 128, 4, 2), (512, 1, 64, 64, 4, 2)),
    "Llama-1B": ((128256, 16, 2048, 8192, 32, 8), (128256, 2, 1024, 4096, 16, 8)),
    "SmolLM2-1.7B-135M": ((49152, 24, 2048, 8192, 32, 32), (49152, 30, 576, 1536, 9, 3)),
    "Llama-8B-1B": ((128256, 32, 4096, 14336, 32, 8), (128256, 16, 2048, 8192, 32, 8)),
}


def random_pair(name: str, dtype: str, agreement: float, device: torch.device) -> tuple[Any, Any]:
    """The target counts upwards. The draft is as often right as it claims, `agreement` on average.

    Its second choices are noise and no text repeats, so siblings and lookup gain nothing.
    """
    torch.manual_seed(0)
    target_shape, draft_shape = SHAPES[name]
    tokens = torch.arange(target_shape[0], device=device)
    confidence = torch.rand(len(tokens), device=device) ** (1 / agreement - 1)
    is_right = torch.rand_like(confidence) < confidence
    guesses, wrong = tokens.roll(-1), (~is_right).nonzero()[:, 0]
    guesses[wrong] = guesses[wrong.roll(len(wrong) // 2)]
    return (
        _bigram_model(target_shape, dtype, tokens.roll(-1), torch.ones_like(confidence)),
        _bigram_model(draft_shape, dtype, guesses, confidence),
    )


@torch.no_grad()
def _bigram_model(shape: tuple[int, ...], dtype: str, follower: Tensor, confidence: Tensor) -> Any:
    """Every layer does its full work, but the last token's embedding drowns the result."""
    settings = dict(zip(_FIELDS, shape, strict=True))
    config = LlamaConfig(**settings, max_position_embeddings=8192, eos_token_id=None)
    with follower.device:
        model = AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
    signs = model.get_input_embeddings().weight.normal_().sign()
    model.get_input_embeddings().weight.copy_(1024 * signs)
    lead = confidence.logit(eps=1e-3) + math.log(config.vocab_size)
    model.lm_head.weight[follower] = (signs * lead[:, None] / config.hidden_size).to(signs.dtype)
    return model
