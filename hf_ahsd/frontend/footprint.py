"""Works out from a plan what its keys and values will take, before any pass has run."""

from collections import Counter
from typing import Any

from hf_ahsd.drafts.heads.runner import is_head
from hf_ahsd.engine.memory import Footprint, Kept
from hf_ahsd.executor.forward.selection import suits_core
from hf_ahsd.executor.model.info import model_info
from hf_ahsd.frontend.planning.plan import ExecutionPlan
from hf_ahsd.kernels.cache import BLOCK_CELLS, SCALE_BYTES
from hf_ahsd.quantize.layers import quantized_layers
from hf_ahsd.support.model_kinds import unwrap

_STATES_WITH_PREFIX_CACHE = 5  # its own, the one that it started from, and three to be cached


def footprint_of(plan: ExecutionPlan, slots: int, chunk_size: int) -> Footprint:
    model, settings = plan.model, plan.settings
    in_core = plan.target != "chain" and suits_core(model)
    layers = _kept_by(model, in_core, bool(quantized_layers(model)), chunk_size)
    per_row = _recurrent_bytes(model, plan)
    if (features := settings.features(model)) is not None:
        layers.append(Kept(features.numbers_per_token * model.dtype.itemsize, None, not in_core))
    if settings.has_draft_model and not settings.drafts_from_states:
        draft, precision = unwrap(settings.draft) or model, settings.config.draft_precision
        in_core = precision != "stock" and not is_head(draft) and suits_core(draft)
        is_int8 = precision != "native" or bool(quantized_layers(draft))
        own = _kept_by(draft, in_core, is_int8, chunk_size)
        per_row += _recurrent_bytes(draft, plan)
        # A lean draft keeps all its tokens.
        layers += own if in_core else [each._replace(most_tokens=None) for each in own]
    return Footprint(layers, settings.max_block + 1, longest_whole_text(plan, slots), per_row)


def longest_whole_text(plan: ExecutionPlan, slots: int) -> int:
    """Later prompts may part from a text anywhere, so it stays whole if it can be cached."""
    if (cache := plan.settings.prefix_cache) is None:
        return 0
    room = cache.most_bytes
    if (limit := plan.settings.max_kv_memory) is not None:
        room = min(room, limit // (2 * slots))
    numbers = sum(layer.numbers_per_token for layer in model_info(plan.model).key_values)
    return int(room // max(numbers * plan.model.dtype.itemsize, 1))


def _recurrent_bytes(model: Any, plan: ExecutionPlan) -> int:
    """A row's state, its usual checkpoints, and the traces of its guesses, all in fp32."""
    states = 2 if plan.settings.prefix_cache is None else _STATES_WITH_PREFIX_CACHE
    return 4 * sum(
        states * layer.numbers_per_row + plan.settings.max_block * layer.numbers_per_guess
        for layer in model_info(model).recurrent
    )


def _kept_by(model: Any, in_core: bool, is_int8: bool, chunk_size: int) -> list[Kept]:
    itemsize = 2 if in_core and is_int8 else model.dtype.itemsize
    by_window: Counter[int | None] = Counter()
    for layer in model_info(model).key_values:
        scales = layer.heads * SCALE_BYTES if in_core else 0
        by_window[layer.window] += layer.numbers_per_token * itemsize + scales

    def most_tokens(window: int) -> int:
        """What has left the window is dropped between passes, and only in larger pieces."""
        return window + chunk_size + max(window // 4, BLOCK_CELLS)

    return [
        Kept(size, window and most_tokens(window), is_padded=not in_core)
        for window, size in by_window.items()
    ]
