"""Chooses how a model's passes run. The core gets them only once it has matched the model."""

from collections.abc import Collection

import torch
from transformers import PreTrainedModel

from hf_ahsd.executor.families.modules import can_pick
from hf_ahsd.executor.families.readers import has_reader
from hf_ahsd.executor.forward.core import CoreForward
from hf_ahsd.executor.forward.stock import stock_forward
from hf_ahsd.executor.model.stock_code import (
    active_dropout,
    adapter_name_hooks,
    code_of,
    hooked_module,
    is_lora_layer,
    modification_of,
    settings_of,
)
from hf_ahsd.executor.runners.base import ForwardRequest, ModelRunner
from hf_ahsd.executor.runners.prefill import holder_of_cache
from hf_ahsd.executor.runners.slots import Forward, SlotRunner
from hf_ahsd.executor.tree import DraftTree
from hf_ahsd.executor.trial import passes_on_replica, trial_tokens
from hf_ahsd.kernels.library import load_core
from hf_ahsd.kernels.timings.float_products import faster_products, float_products
from hf_ahsd.quantize.layers import quantized_layers
from hf_ahsd.support.compat import ACCELERATE_HOOK, attention_back_end
from hf_ahsd.support.memo import Memo

# The passes of a usual call, by width: lone tokens, blocks, and a prompt.
_USUAL_CALL = {1: 8, 8: 24, 128: 2}
_TORCHS_HANDICAP = 1.5  # its forward has hundreds of dispatches more, and timings are noisy
_TRIAL_TOKENS = 6
# Of the logits' length. One bit can tip an activation's rounding to 8 or 16 bits.
_FP32_TOLERANCE, _ROUNDED_TOLERANCE = 1e-3, 0.1

#: PEFT's name for no adapter.
BASE_MODEL = "__base__"

_PASSES_TRIAL = Memo[bool]()


class Mendable(str):
    """A reason against the core that the user can remove."""


def best_forward(model: PreTrainedModel) -> Forward:
    return core_forward(model) or stock_forward(model)


def core_forward(
    model: PreTrainedModel, cache_dtype: torch.dtype | None = None
) -> CoreForward | None:
    """The core's forward for one call, as the model is now, or None if the core must not run it."""
    found = _try_core(model, cache_dtype)
    return found if isinstance(found, CoreForward) else None


def why_not_core(model: PreTrainedModel) -> str | None:
    """Why the core must not run the model as it is now, or None if it may."""
    found = _try_core(model)
    return None if isinstance(found, CoreForward) else found


def suits_core(model: PreTrainedModel) -> bool:
    """Whether the core can run it, as far as can be seen without a pass."""
    return _obstacle(model) is None


def picks_adapters(model: PreTrainedModel, names: Collection[str]) -> bool:
    """Whether the core can give each row one of these LoRA adapters, or `BASE_MODEL`."""
    layers = [each for each in model.modules() if is_lora_layer(each) and hasattr(each, "lora_A")]
    if not set(names) <= {BASE_MODEL, *(name for layer in layers for name in layer.lora_A)}:
        return False
    if why_not_core(model) or any(each.merged or each.disable_adapters for each in layers):
        return False
    return bool(layers) and all(
        can_pick(layer, name)
        for layer in layers
        for name in {*names, *layer.active_adapters}.intersection(layer.lora_A)
    )


def uses_our_products(model: PreTrainedModel) -> bool:
    """Whether the model's own forward does, in a pass of any usual width."""
    products = float_products(model)
    return bool(quantized_layers(model) or (products and any(map(products.wins, _USUAL_CALL))))


def _obstacle(model: PreTrainedModel) -> str | None:
    if model.device.type != "cpu":
        return f"the core runs only on a CPU, and the model is on {model.device.type}"
    if not has_reader(model):
        return f"the core does not know the architecture of {type(model).__name__}"
    back_end = attention_back_end(model.config.get_text_config(decoder=True))
    if back_end not in ("eager", "sdpa"):
        return Mendable(f"the model asks for {back_end} attention (ask for eager or SDPA)")
    if load_core() is None:
        return "the compiled core is not installed, or is turned off"
    if dropout := active_dropout(model):
        return Mendable(f"{dropout} is at work in training mode (set it to 0, or call `.eval()`)")
    modification = modification_of(model, allows_lora=True)
    return Mendable(modification) if modification and _has_users_hook(model) else modification


def _has_users_hook(model: PreTrainedModel) -> bool:
    """The user cannot take off the hooks that place layers on devices, or that name adapters."""
    return bool(hooked_module(model)) and not any(
        hasattr(each, ACCELERATE_HOOK) or adapter_name_hooks(each) for each in model.modules()
    )


def _try_core(model: PreTrainedModel, cache_dtype: torch.dtype | None = None) -> CoreForward | str:
    if obstacle := _obstacle(model):
        return obstacle
    if torch.is_autocast_enabled("cpu"):
        return Mendable("autocast is on (generate outside it)")
    if _torch_is_faster(model):
        return "torch's own products were timed as much faster on this CPU"
    try:
        forward = CoreForward(model, cache_dtype)
    except (AttributeError, ValueError) as error:
        return f"the model could not be read for the core ({str(error).rstrip('.')})"
    state = load_core(), code_of(model), settings_of(model), repr(vars(model.config)), model.dtype
    if _PASSES_TRIAL.get(model, lambda: _passes_trial(model), state):
        return forward
    return "the core's logits were not the model's own in a trial"


def _passes_trial(model: PreTrainedModel) -> bool:
    return passes_on_replica(model, "slots", CoreForward) and _matches(model)


def _torch_is_faster(model: PreTrainedModel) -> bool:
    if (products := float_products(model)) is None or products.ours is None:
        return False
    return _TORCHS_HANDICAP * products.torchs.total(_USUAL_CALL) < products.ours.total(_USUAL_CALL)


@torch.no_grad()
def _matches(model: PreTrainedModel) -> bool:
    """The replica has vouched for the code. This is for the model's own modules and shapes."""
    tokens, tree = trial_tokens(model, _TRIAL_TOKENS), DraftTree()
    request = ForwardRequest(0, tokens[:1], tree, tree.add_chain(tokens[1:]))
    [ours] = SlotRunner(CoreForward(model), slots=1).forward([request])
    with faster_products(model)(len(tokens)):
        ids = torch.tensor([tokens], device="cpu")
        # The class's forward, since a trainer may have put mixed precision around the model's.
        output = type(model).forward(model, input_ids=ids, use_cache=False, return_dict=True)
        own = output.logits[0].float()
    if own.shape != ours.shape:
        return False
    is_rounded = model.dtype != torch.float32 or quantized_layers(model)
    errors = (ours - own).norm(dim=-1) / own.norm(dim=-1).clamp(min=1e-30)
    # The median, since a real model's prediction at an attention sink is noise.
    return bool(errors.median() <= (_ROUNDED_TOLERANCE if is_rounded else _FP32_TOLERANCE))


def runs_in_core(runner: ModelRunner) -> bool:
    return isinstance(getattr(holder_of_cache(runner), "model", None), CoreForward)
