"""Gives a GGUF model's tensors transformers' names, and undoes what llama.cpp did to them."""

import functools
import re
from collections.abc import Callable
from typing import Any

import gguf
import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.integrations.gguf import GGUF_ARCHS
from transformers.modeling_gguf_pytorch_utils import TENSOR_PROCESSORS

from hf_ahsd.quantize.imported.conversions import converted
from hf_ahsd.quantize.imported.gguf.reading import GgufModel
from hf_ahsd.quantize.imported.stored import Stored, rearranged, row_numbers

#: Their queries and keys have the channels that RoPE turns together side by side.
_PAIRS_CHANNELS = frozenset("deci granite granitemoe llama mistral3 smollm3".split())
#: For these, transformers' processors mend the values of some tensors.
_CHANGED_VALUES = {"bloom": "attn_qkv", "mamba": "ssm_a"}
_CHANGED_VALUES |= dict.fromkeys(("gemma2", "gemma3", "nemotron"), "norm.weight")
#: Names that the gguf package does not map, or not for all families.
_IN_A_LAYER = {
    r"experts\.down_proj": "ffn_down_exps.weight",
    r"experts\.down_proj_bias": "ffn_down_exps.bias",
    r"experts\.gate_up_proj": "ffn_gate_up_exps.weight",
    r"experts\.gate_up_proj_bias": "ffn_gate_up_exps.bias",
    r"(mlp\.gate|mlp\.router|moe\.router)\.weight": "ffn_gate_inp.weight",
    r"router\.scale": "ffn_gate_inp.scale",
    r"router\.per_expert_scale": "ffn_down_exps.scale",
    r"e_score_correction_bias": "exp_probs_b.bias",
}
#: They went into the config, or serve only llama.cpp.
_NOT_WEIGHTS = re.compile(r"^rope_|\.attn_rot_embd")


def named_tensors(file: GgufModel, model: PreTrainedModel) -> dict[str, Stored]:
    """By the model's names. A tensor that it has no use for is an error."""
    if file.architecture in GGUF_ARCHS:
        found = converted(file.tensors, model, GGUF_ARCHS[file.architecture](model.config))
        own = model.state_dict()
        unused = [each.name for name, each in found.items() if name not in own]
    else:
        names = _Names(file, model)
        found = {name: each for name in model.state_dict() if (each := names.find(name))}
        unused = list(names.unused)
    for name in unused:
        if not (_NOT_WEIGHTS.search(name) or _is_spare(name, model)):
            raise ValueError(
                f"Nothing uses the tensor {name}, so the model would not be the file's."
            )
    return found


def _is_spare(name: str, model: PreTrainedModel) -> bool:
    """Of a head for multi-token prediction, or of keys that a layer takes from an earlier one."""
    layer, config = re.match(r"blk\.(\d+)\.(attn_[kv])?", name), model.config
    shared = getattr(config, "num_kv_shared_layers", 0) if layer and layer[2] else 0
    return layer is not None and int(layer[1]) >= config.num_hidden_layers - shared


class _Names:
    def __init__(self, file: GgufModel, model: PreTrainedModel) -> None:
        self.unused = dict(file.tensors)
        self._file, self._config, self._prefix = file, model.config, model.base_model_prefix
        known = {name: number for number, name in gguf.MODEL_ARCH_NAMES.items()}
        if file.architecture not in known:
            raise ValueError(f"The gguf package does not know {file.architecture}. Upgrade it.")
        self._table = gguf.get_tensor_name_map(
            known[file.architecture], model.config.num_hidden_layers
        )

    def find(self, own: str) -> Stored | None:
        name = self._file_name(own) or ""
        if name in self._file.tensors:
            return self._restored(self._take(name))
        halves = [name.replace("_gate_up_", f"_{each}_") for each in ("gate", "up")]
        if not all(each in self._file.tensors for each in halves):
            return None
        gate, up = map(self._take, halves)
        if gate.shape != up.shape:
            raise ValueError(f"The tensors {gate.name} and {up.name} differ in their shapes.")
        if name.endswith("bias"):
            return _computed(gate, self._join(gate.floats(), up.floats()))
        return rearranged([gate, up], self._join(*row_numbers([gate, up])))

    def _file_name(self, own: str) -> str | None:
        for pattern, name in _IN_A_LAYER.items():
            if layer := re.search(rf"\.(\d+)\.(.*[._])?{pattern}$", own):
                return f"blk.{layer[1]}.{name}"
        stem, ending = own.rsplit(".", 1) if own.endswith((".weight", ".bias")) else (own, "")
        for each in (stem, stem.removeprefix(f"{self._prefix}.")):
            if (known := self._table.get_name(each)) is not None:
                return known if known in self._file.tensors else f"{known}.{ending or 'weight'}"
        return None

    def _take(self, name: str) -> Stored:
        self.unused.pop(name, None)
        return self._file.tensors[name]

    def _join(self, gates: Tensor, ups: Tensor) -> Tensor:
        if self._file.architecture == "gpt-oss":  # in which they alternate
            return torch.stack([gates, ups], 2).flatten(1, 2)
        return torch.cat([gates, ups], 1)

    def _restored(self, stored: Stored) -> Stored:
        architecture = self._file.architecture
        if architecture in _PAIRS_CHANNELS and re.search(r"\.attn_[qk]\.", stored.name):
            unpaired = self._processor("llama", stored.name)
            if len(stored.shape) == 1:
                return _computed(stored, unpaired(stored.floats(torch.float32)))
            return rearranged([stored], unpaired(*row_numbers([stored])))
        if architecture in _CHANGED_VALUES and _CHANGED_VALUES[architecture] in stored.name:
            mend = self._processor(architecture, stored.name)
            return Stored.whole(
                stored.name, stored.shape, lambda: mend(stored.floats(torch.float32))
            )
        return stored

    def _processor(self, architecture: str, name: str) -> Callable[[Tensor], Tensor]:
        process: Any = TENSOR_PROCESSORS[architecture](self._settings).process
        return lambda values: torch.from_numpy(process(values.numpy(), name).weights.copy())

    @functools.cached_property
    def _settings(self) -> dict[str, Any]:
        return self._config.to_dict()


def _computed(source: Stored, values: Tensor) -> Stored:
    return Stored.whole(source.name, values.shape, lambda: values)
