"""Tries an untested architecture against its own plain forward pass, once."""

import weakref

import torch
from torch import nn
from transformers import PreTrainedModel

from hf_ahsd.models.adapter import ForwardRequest
from hf_ahsd.models.lanes import LaneAdapter
from hf_ahsd.models.stock import StockForward
from hf_ahsd.tree import DraftTree

_results: weakref.WeakKeyDictionary[nn.Module, dict[str, str | None]] = weakref.WeakKeyDictionary()


def probe_failure(model: PreTrainedModel) -> str | None:
    """How the model fails on ragged rows and a tree of guesses, or None if it gets them right."""
    by_back_end = _results.setdefault(model, {})
    back_end = model.config._attn_implementation
    if back_end not in by_back_end:
        try:
            by_back_end[back_end] = _compare(model)
        except (torch.OutOfMemoryError, MemoryError):
            raise
        except Exception as error:  # whatever an unknown model raises, it means "cannot drive"
            by_back_end[back_end] = f"{type(error).__name__}: {error}"
    return by_back_end[back_end]


@torch.no_grad()
def _compare(model: PreTrainedModel) -> str | None:
    config = model.config.get_text_config(decoder=True)
    tokens = [(config.vocab_size // 3 + 5 * step) % config.vocab_size for step in range(12)]
    long, short, (decoy, first, second) = tokens[:7], tokens[7:9], tokens[9:]
    forward = StockForward(model)
    adapter = LaneAdapter(forward, slots=2)
    adapter.forward([ForwardRequest(0, long[:-1]), ForwardRequest(1, short[:-1])])
    if len(adapter.export(0)) != 2 * config.num_hidden_layers:
        return "some of its layers keep no keys and values of their own"
    tree = DraftTree()
    nodes = tree.add_chain([decoy]) + tree.add_chain([first, second])
    read = adapter.forward([ForwardRequest(0, long), ForwardRequest(1, short, tree, nodes)])

    tolerance = max(1e-4, 12 * torch.finfo(model.dtype).eps)
    for text, logits in ((long, read[0]), ([*short, first, second], read[1])):
        ids = torch.tensor([text], device=forward.device)
        expected = model(input_ids=ids, use_cache=False).logits[0, -1].float()
        if not (logits[-1] - expected).norm() <= tolerance * expected.norm():
            return "its logits change under a custom attention mask"
    return None
