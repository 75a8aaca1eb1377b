"""The head for multi-token prediction that Qwen3.5's checkpoints hold, under the names `mtp.*`."""

import copy
import json
import os
import re
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoConfig, AutoModel, PreTrainedConfig, PreTrainedModel
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME, cached_file

from hf_ahsd.drafts.heads.common import Attend, Head, turned
from hf_ahsd.support.aliases import Keywords
from hf_ahsd.support.checkpoint_files import (
    MTP_PREFIX,
    checkpoint_files,
    read_mtp_head,
    read_tensors,
)
from hf_ahsd.support.memo import Memo
from hf_ahsd.support.pretrained import check_hub_options

_FAMILIES = ("qwen3_5_text", "qwen3_5_moe_text")
_TARGET_NORMS = ("model.norm.weight", "model.language_model.norm.weight")
_ONE_EXPERT = re.compile(r"(.+\.experts)\.0\.down_proj\.weight")

_OWN_HEAD = Memo["MtpDraft"]()


class MtpDraft(Head):
    """Pass it as `assistant_model`, with the model from whose checkpoint it comes."""

    def __init__(self, config: PreTrainedConfig, weights: dict[str, Tensor]) -> None:
        super().__init__()
        self.config = config = copy.deepcopy(config)
        config.num_hidden_layers, config.layer_types = 1, ["full_attention"]
        self.embed_tokens = self.lm_head = self.token_ids = None
        with torch.device("meta"):
            tower = AutoModel.from_config(config)
            self.fc = nn.Linear(2 * config.hidden_size, config.hidden_size, bias=False)
        self.layers, self.norm = tower.layers, tower.norm
        norms = (copy.deepcopy(tower.norm) for _ in range(3))
        self.target_norm, self.pre_fc_norm_embedding, self.pre_fc_norm_hidden = norms
        self.keep_rotary(type(tower.rotary_emb)(config))
        try:
            self.load_state_dict(weights, assign=True)
        except RuntimeError as error:
            raise ValueError(f"The `mtp.*` weights are not those of one layer: {error}") from error

    @classmethod
    def from_pretrained(
        cls,
        name: str | os.PathLike[str],
        *,
        dtype: torch.dtype | str = "auto",
        device_map: torch.device | str | int | None = None,
        **hub_options: Any,
    ) -> "MtpDraft":
        """`name` is the model's folder or Hub id. `hub_options` are `revision` and the like."""
        check_hub_options("MtpDraft.from_pretrained", hub_options)
        config = AutoConfig.from_pretrained(name, **hub_options).get_text_config(decoder=True)
        if config.model_type not in _FAMILIES:
            raise ValueError(
                f"MtpDraft reads Qwen3.5's heads, and {name} is a {config.model_type}."
            )
        head = cls(config, _read_weights(name, _fetch_files(os.fspath(name), hub_options)))
        head.ready(dtype, device_map)
        return head

    def feature_layers(self, target: PreTrainedModel) -> list[int]:
        """The last layer, whose output it reads. Raises ValueError if the two do not fit."""
        theirs = target.config.get_text_config(decoder=True)
        for name in ("model_type", "hidden_size", "vocab_size"):
            if (own := getattr(self.config, name)) != (found := getattr(theirs, name)):
                raise ValueError(f"This head is another model's: its {name} is {own}, not {found}.")
        return [theirs.num_hidden_layers]

    def fuse(self, features: Tensor) -> Tensor:
        return self.target_norm(features)

    def forward(
        self, embeddings: Tensor, hidden: Tensor, positions: Tensor, attend: Attend
    ) -> Tensor:
        """The states from which the logits follow, and which the next step reads."""
        both = self.pre_fc_norm_embedding(embeddings), self.pre_fc_norm_hidden(hidden)
        hidden, [layer] = self.fc(torch.cat(both, -1)), self.layers
        angles = self.angles(hidden, positions)
        hidden = hidden + _attention(layer.self_attn, layer.input_layernorm(hidden), angles, attend)
        return self.norm(hidden + layer.mlp(layer.post_attention_layernorm(hidden)))

    def normed(self, hidden: Tensor) -> Tensor:
        return hidden


def comes_with_head(model: PreTrainedModel) -> bool:
    """Whether its family's checkpoints hold one that transformers would not read."""
    return model.config.get_text_config(decoder=True).model_type in _FAMILIES


def own_head(model: PreTrainedModel) -> MtpDraft | None:
    """The head in the files that the model was loaded from."""
    if not comes_with_head(model):
        return None
    head = _OWN_HEAD.get(model, lambda: _read_own_head(model))
    device = model.get_output_embeddings().weight.device
    return head.to("cpu" if device.type == "meta" else device, model.dtype)


def _read_own_head(model: PreTrainedModel) -> MtpDraft:
    if not (files := checkpoint_files(model)):
        raise ValueError(
            "The files that this model was loaded from were not found. Load its head with "
            "hf_ahsd.MtpDraft.from_pretrained, and pass that as `assistant_model`."
        )
    config = model.config.get_text_config(decoder=True)
    head = MtpDraft(config, _read_weights(model.name_or_path, files))
    head.ready("auto", None)
    return head


def _attention(module: Any, inputs: Tensor, angles: Any, attend: Attend) -> Tensor:
    size = module.head_dim
    queries, gates = module.q_proj(inputs).unflatten(-1, (-1, 2 * size)).chunk(2, -1)
    keys, values = (
        each(inputs).unflatten(-1, (-1, size)) for each in (module.k_proj, module.v_proj)
    )
    by_head = (each.transpose(1, 2) for each in (module.q_norm(queries), module.k_norm(keys)))
    queries, keys = (turned(each, *angles) for each in by_head)
    results = attend(0, queries, keys, values.transpose(1, 2)) * gates.sigmoid()
    return module.o_proj(results.flatten(2))


def _is_wanted(key: str) -> bool:
    """The head's weights, and the target's last norm."""
    return key.startswith(MTP_PREFIX) or key in _TARGET_NORMS


def _fetch_files(name: str, options: Keywords) -> list[Path]:
    """Only the shards that hold the head."""
    files = {SAFE_WEIGHTS_NAME}
    optional = {"_raise_exceptions_for_missing_entries": False}
    if index := cached_file(name, SAFE_WEIGHTS_INDEX_NAME, **options, **optional):
        places = json.loads(Path(index).read_bytes())["weight_map"]
        files = {file for key, file in places.items() if _is_wanted(key)}
    return [Path(cached_file(name, file, **options)) for file in files]


def _read_weights(name: str | os.PathLike[str], files: list[Path]) -> dict[str, Tensor]:
    weights = read_tensors(files, _is_wanted)
    if not any(key.startswith(MTP_PREFIX) for key in weights):
        raise ValueError(
            f"{name} has no `mtp.*` weights. transformers drops them from a model that it saves, "
            "so give MtpDraft.from_pretrained the original checkpoint."
        )
    if not read_mtp_head(files):
        raise ValueError(f"The head of {name} is quantized. Load it from the original checkpoint.")
    renamed = dict.fromkeys(_TARGET_NORMS, "target_norm.weight")
    return _with_fused_experts(
        {renamed.get(key, key.removeprefix(MTP_PREFIX)): value for key, value in weights.items()}
    )


def _with_fused_experts(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """A checkpoint may hold each expert on its own."""
    for prefix in [match[1] for match in map(_ONE_EXPERT.fullmatch, weights) if match]:
        stacks = {}
        for part in ("gate_proj", "up_proj", "down_proj"):
            count = sum(key.startswith(prefix) and f".{part}." in key for key in weights)
            own = [weights.pop(f"{prefix}.{expert}.{part}.weight") for expert in range(count)]
            stacks[part] = torch.stack(own)
        weights[f"{prefix}.gate_up_proj"] = torch.cat([stacks["gate_proj"], stacks["up_proj"]], 1)
        weights[f"{prefix}.down_proj"] = stacks["down_proj"]
    return weights
