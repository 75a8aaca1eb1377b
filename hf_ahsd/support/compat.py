"""The private names of torch, transformers and PEFT that we rely on.

No other module touches such a name, and tests/test_compat.py fails when one goes away.
"""

import collections
import copy
import inspect
import struct
import sys
import threading
from collections.abc import Collection
from operator import attrgetter, methodcaller
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.modules import module as every_module
from torch.utils._pytree import tree_leaves, tree_map_only
from transformers import Cache, CompileConfig, GenerationConfig, PreTrainedConfig, PreTrainedModel
from transformers.utils import ModelOutput

from hf_ahsd.support.aliases import Keywords

__all__ = ["tree_leaves", "tree_map_only"]

# torch
GLOBAL_HOOKS = every_module._global_forward_hooks, every_module._global_forward_pre_hooks
NO_TORCH_FUNCTION: Any = torch._C._disabled_torch_function_impl
ACCELERATE_HOOK = "_hf_hook"
COMPILED_FROM = "_torchdynamo_orig_callable"
DYNAMIC_INT8_WEIGHTS = "_packed_params"
forward_hooks = attrgetter("_forward_hooks", "_forward_pre_hooks")
submodules = attrgetter("_modules")
own_parameters = attrgetter("_parameters")
own_buffers = attrgetter("_buffers")
unsaved_buffers = attrgetter("_non_persistent_buffers_set")
compiled_call = attrgetter("_compiled_call_impl")
edit_count = attrgetter("_version")
wrapper_tensor = torch.Tensor._make_wrapper_subclass
TORCH_LIBRARY_PATH = torch._C.__file__

# transformers
SAMPLING_LOOP, NEXT_INPUTS = "_sample", "_update_model_kwargs_for_generation"
CANDIDATE_FACTORY, NORM_HELPER = "_get_candidate_generator", "_norm"
attention_back_end = attrgetter("_attn_implementation")
takes_attention_back_end = attrgetter("_supports_attention_backend")
takes_dynamic_cache = methodcaller("_supports_default_dynamic_cache")
prepared_pad_token = attrgetter("_pad_token_tensor")
prefill = attrgetter("_prefill")
would_compile = attrgetter("_valid_auto_compile_criteria")
prefix_constraint = attrgetter("_prefix_allowed_tokens_fn", "_num_beams")
#: What transformers' own candidate generators remember of a text, as it is when they start.
GENERATOR_STATE = {
    "prev_assistant_ids": None,
    "_prev_assistant_ids": None,
    "prev_target_ids_len": None,
    "_target_seq_len_with_candidates": 0,
    "_last_ids_length": 0,
}

# PEFT switches its adapters on and off with these.
LORA_SWITCHES = ("_disable_adapters", "_active_adapter", "merged_adapters", "scaling")


def written_arguments(operation: Any, args: Any, kwargs: Any) -> list[Any]:
    """The arguments that an ATen operation changes in place."""
    declared = operation._schema.arguments
    given = dict(zip((each.name for each in declared), args, strict=False)) | kwargs
    return [
        given.get(each.name) for each in declared if each.alias_info and each.alias_info.is_write
    ]


def module_with_contents_of(module: torch.nn.Module) -> torch.nn.Module:
    """A module that always has the same children and tensors, and does not refer to `module`."""
    other = torch.nn.Module()
    vars(other).update({key: vars(module)[key] for key in ("_modules", "_parameters", "_buffers")})
    return other


def mark_loaded(value: Any) -> None:
    """Or else transformers would fill this module or tensor with random numbers."""
    value._is_hf_initialized = True


def mark_as_parameter(tensor: Tensor) -> None:
    tensor._is_param = True


def keep_own_names_when_saving(model: PreTrainedModel) -> None:
    """Keeps transformers from going back to the layout that the original floats had."""
    model._weight_conversions = []


def with_eager_experts(config: PreTrainedConfig) -> PreTrainedConfig:
    """A copy under which a mixture multiplies by one expert's weights at a time."""
    config = copy.copy(config)
    config._experts_implementation_internal = "eager"
    return config


def uncompiled(model: PreTrainedModel) -> PreTrainedModel:
    return getattr(model, "_orig_mod", model)


def compiling_context(compiled: Any) -> Any:
    """The decorator that `torch.compile` has made this function with, if it shows."""
    if not inspect.isfunction(compiled) or not hasattr(compiled, COMPILED_FROM):
        return None
    held = dict(zip(compiled.__code__.co_freevars, compiled.__closure__ or (), strict=True))
    return held["self"].cell_contents if "self" in held else None


def compiled_graphs() -> int:
    """How many graphs torch has compiled in this process."""
    return int(torch._dynamo.utils.counters["stats"]["unique_graphs"])


def mark_static_address(tensor: Tensor) -> None:
    """A CUDA graph may then write to it. At another address, that is only recorded again."""
    torch._dynamo.mark_static_address(tensor, guard=False)


def ready_thread_for_cuda_graphs() -> None:
    """Older releases of torch set them up only for the thread that first imported them."""
    from torch._inductor.cudagraph_trees import local

    if not hasattr(local, "tree_manager_containers"):
        local.tree_manager_containers = {}
        local.tree_manager_locks = collections.defaultdict(threading.Lock)


def compiles_everywhere(config: CompileConfig) -> bool:
    """Whether `generate` would follow it on a CPU too."""
    return bool(config._compile_all_devices)


def is_prepared(generation_config: GenerationConfig) -> bool:
    return hasattr(generation_config, "_eos_token_tensor")


def dropped_mask_length(generation_config: GenerationConfig) -> int | None:
    """`generate` drops a mask that is all ones, and keeps only its length."""
    return getattr(generation_config, "_mask_length", None)


def is_parallel(model: PreTrainedModel) -> bool:
    """Whether transformers has spread it over processes: by tensors, experts or pipeline stages."""
    has_mesh = getattr(model, "_device_mesh", None) is not None
    return has_mesh or (getattr(model, "_tp_size", None) or 1) > 1


def is_callers_cache(cache: Any) -> bool:
    return bool(getattr(cache, "_is_user_defined", False))


def set_attention_back_end(config: PreTrainedConfig, name: str) -> None:
    """Sets it for this config alone. The setter would reach sub-configs, which copies share."""
    config._attn_implementation_internal = name


def next_inputs(model: PreTrainedModel, outputs: ModelOutput, inputs: Keywords) -> Keywords:
    """The mask and the positions of plain decoding's next step."""
    return getattr(model, NEXT_INPUTS)(outputs, dict(inputs), model.config.is_encoder_decoder)


def record_past(cache: Cache) -> None:
    """Have sliding and recurrent layers keep what a rollback needs."""
    cache.activate_past_recording(recurrent_states_to_keep=sys.maxsize)


def gguf_header(file: Path, whole_lists: Collection[str]) -> tuple[dict[str, Any], list[Any], int]:
    """The metadata, each tensor's name, shape, type and offset, and the end of the header.

    Any other list of texts than the `whole_lists` is given as its length. The public readers take
    many seconds over a vocabulary, or refuse common types.
    """
    from transformers.integrations.gguf import reader

    blob = memoryview(reader._mapped(str(file)))
    try:
        metadata, count, place = reader._read_metadata(blob, str(file), whole_lists)
    except ValueError as error:  # the later parts of a split model name no architecture
        if "general.architecture" not in str(error):
            raise
        count, keys = struct.unpack_from("<QQ", blob, 8)
        metadata, place = {}, 24
        for _ in range(keys):
            key, place = reader._read_string(blob, place)
            metadata[key], place = reader._read_value(blob, place + 4, blob[place])
    return metadata, *reader._read_tensor_table(blob, count, place)
