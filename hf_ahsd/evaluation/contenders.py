"""The ways of decoding that a run compares."""

import copy
import dataclasses
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from transformers.pytorch_utils import Conv1D

from hf_ahsd.config import PRECISIONS, AHSDConfig
from hf_ahsd.costs.float_products import takes_our_products
from hf_ahsd.heads.runner import is_head
from hf_ahsd.hf.entry import generate_as_given, stock_generate
from hf_ahsd.introspect.twins import twin_of
from hf_ahsd.quantize.packed_layers import PackedLinear, float_layers, swap_class
from hf_ahsd.quantize.packing import pack_weights
from hf_ahsd.quantize.quantizing import int8_copy
from hf_ahsd.results.file import PLAIN

_PEERS: dict[str, dict[str, Any]] = {
    "assisted": {},
    "lookup": {"prompt_lookup_num_tokens": 10},
    "ensemble": {"assistant_ensemble_weight": 0.7},
    "draft": {},
}
#: These change how a budget is spent, so at 0 each would only repeat exact mode.
_SPENDING_ABLATIONS: dict[str, dict[str, Any]] = {
    "bypass-only": {"relax": False},
    "relax-only": {"bypass": False},
    "fixed-threshold": {"fixed_threshold": 0.9},
}
_ABLATIONS: dict[str, dict[str, Any]] = {
    **_SPENDING_ABLATIONS,
    "no-siblings": {"siblings": False},
    "no-lookup": {"lookup": False},
    "stock-draft": {"draft_precision": "stock"},
}
#: Gains that are not AHSD's own, each with the contenders that are run again with it.
_TWINS = {
    "packed": (PLAIN, "ahsd"),
    "int8": (PLAIN, "ahsd"),
    "int4": (PLAIN, "ahsd"),
    "widened": (PLAIN, "assisted"),
}


@dataclass(frozen=True)
class Contender:
    mode: str
    #: Set for AHSD, and None for the modes that transformers ships.
    config: AHSDConfig | None = None
    arguments: dict[str, Any] = field(default_factory=dict)
    #: Which twin of the target it runs on, if not on the target itself.
    twin: str | None = None

    @property
    def name(self) -> str:
        return f"{self.mode} {self.twin}" if self.twin else self.mode

    @property
    def uses_draft(self) -> bool:
        return self.mode not in (PLAIN, "lookup")

    @property
    def takes_batches(self) -> bool:
        return self.config is not None or self.mode in (PLAIN, "draft")

    def bind(self, model: Any, draft: dict[str, Any]) -> Callable[..., Any]:
        """A function that takes the arguments of `generate`. `draft` holds those for the draft."""
        if self.mode in ("draft", "ensemble") and "assistant_tokenizer" in draft:
            raise ValueError(f"Comparing with {self.mode!r} needs a draft with the same tokenizer.")
        if self.mode in ("assisted", "draft", "ensemble") and is_head(draft["assistant_model"]):
            raise ValueError(f"Comparing with {self.mode!r} needs a draft model, not a head.")
        if self.mode == "draft":
            return functools.partial(draft["assistant_model"].generate)
        arguments = self.arguments | (draft if self.uses_draft else {})
        if self.config is None:
            return functools.partial(stock_generate(model), **arguments)
        return functools.partial(generate_as_given, model, ahsd_config=self.config, **arguments)


def choose_contenders(
    budgets: Sequence[float],
    compare: Sequence[str],
    has_draft: bool,
    profile: Any = None,
    max_regret: float | None = None,
) -> list[Contender]:
    """Plain decoding, the peers named in `compare`, and AHSD with its ablations at each budget."""
    for name in compare:
        if name not in (known := [*_PEERS, *_ABLATIONS, *_TWINS]):
            raise ValueError(f"Cannot compare with {name!r}. Choose from {', '.join(known)}.")
        if name not in ("lookup", *_TWINS) and not has_draft:
            raise ValueError(f"Comparing with {name!r} needs a draft.")
        if name in _SPENDING_ABLATIONS and not any(budgets):
            raise ValueError(f"Comparing with {name!r} needs a max_divergence above 0.")
    contenders = [Contender(PLAIN)]
    contenders += [Contender(name, None, _PEERS[name]) for name in _PEERS if name in compare]
    for budget in dict.fromkeys(budgets):
        config = AHSDConfig(max_divergence=budget, max_regret=max_regret, trace=True)
        variants = {"": config} | {
            f" {name}": dataclasses.replace(config, **changes)
            for name, changes in _ABLATIONS.items()
            if name in compare and (budget > 0 or name not in _SPENDING_ABLATIONS)
        }
        contenders += [
            Contender(f"ahsd {budget:g}{suffix}", variant, {"profile": profile})
            for suffix, variant in variants.items()
        ]
    return contenders + [
        dataclasses.replace(contender, twin=twin)
        for twin, modes in _TWINS.items()
        for contender in contenders
        if twin in compare and contender.mode.startswith(modes)
    ]


def build_twin(model: Any, kind: str | None) -> Any:
    """The target with packed or quantized weights, or with the float products of AHSD's passes."""
    if kind is None:
        return model
    if kind in PRECISIONS:
        pack_weights(twin := int8_copy(model), kind)
        return twin
    if kind == "packed":
        pack_weights(twin := copy.deepcopy(model))
        return twin
    if not takes_our_products(model):
        raise ValueError("'widened' is for a model in fp32, bf16 or fp16 on a CPU.")
    twin = twin_of(model, lambda _: True)
    for layer in float_layers(twin):
        swap_class(layer, PackedLinear, Conv1D)
    return twin
