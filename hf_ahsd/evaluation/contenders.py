"""The ways of decoding that a run compares."""

import copy
import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from hf_ahsd.config import BALANCED, PRECISIONS, Divergence, divergence_text
from hf_ahsd.drafts.sources.resolve import resolve_source
from hf_ahsd.evaluation.methods import Method
from hf_ahsd.evaluation.results.ablations import ABLATIONS
from hf_ahsd.evaluation.results.file import EXACT, PLAIN
from hf_ahsd.frontend.routes.entry import generate_as_given, stock_generate
from hf_ahsd.io.runs.keys import digest
from hf_ahsd.kernels.timings.float_products import takes_our_products
from hf_ahsd.quantize.packed_layers import PackedLinear, float_layers, swap_class
from hf_ahsd.quantize.packing import pack_weights
from hf_ahsd.quantize.quantizing import int8_copy
from hf_ahsd.support.aliases import Keywords
from hf_ahsd.support.model_copies import shallow_copy

_PEERS: dict[str, dict[str, Any]] = {
    "assisted": {},
    "lookup": {"prompt_lookup_num_tokens": 10},
    "ensemble": {"assistant_ensemble_weight": 0.7},
    "draft": {},
}
#: Gains that are not AHSD's own, each with the contenders that are run again with it, and its name.
_VARIANTS = {
    "packed": ((PLAIN, "ahsd"), "packed weights"),
    "int8": ((PLAIN, "ahsd"), "an int8 target"),
    "int4": ((PLAIN, "ahsd"), "an int4 target"),
    "widened": ((PLAIN, "assisted"), "the core's float products"),
}


@dataclass(frozen=True)
class Contender:
    mode: str
    #: Set for AHSD, and None for the modes that transformers ships.
    method: Method | None = None
    arguments: Keywords = field(default_factory=dict)
    #: Which variant of the target it runs on, if not on the target itself.
    variant: str | None = None
    #: How to ask for it, if it may be recommended. Ablations are there to be looked at.
    setting: str | None = None
    #: The part of the method that it does without.
    ablation: str | None = None

    @property
    def name(self) -> str:
        return self.on_variant(self.mode)

    @property
    def exact_mode(self) -> str:
        """The name of the contender that does the same with no budget."""
        has_own = self.ablation is not None and not ABLATIONS[self.ablation].needs_budget
        return self.on_variant(f"{EXACT} {self.ablation}" if has_own else EXACT)

    @property
    def whole_method(self) -> str:
        """The name of the contender that does the same with no ablation."""
        return self.on_variant(self.mode.removesuffix(f" {self.ablation}"))

    @functools.cached_property
    def key(self) -> str:
        """Stored outputs with this key need not be generated again."""
        return digest(self.name, self.method and self.method.fingerprint())

    @property
    def budget(self) -> float | None:
        return None if self.method is None else self.method.config.budget

    @property
    def uses_draft(self) -> bool:
        if self.method is not None:
            return self.method.generator is None
        return self.mode not in (PLAIN, "lookup")

    @property
    def takes_batches(self) -> bool:
        return self.method is not None or self.mode in (PLAIN, "draft")

    def on_variant(self, mode: str) -> str:
        return f"{mode} {self.variant}" if self.variant else mode

    def bind(self, model: PreTrainedModel, draft: Keywords) -> Callable[..., Any]:
        """A function that takes the arguments of `generate`. `draft` holds those for the draft."""
        arguments = self.arguments | (draft if self.uses_draft else {})
        if self.method is not None:
            return functools.partial(
                generate_as_given, model, **self.method.arguments(), **arguments
            )
        if self.mode in ("draft", "ensemble") and "assistant_tokenizer" in draft:
            raise ValueError(f"Comparing with {self.mode!r} needs a draft with the same tokenizer.")
        if (
            self.uses_draft
            and resolve_source(draft["assistant_model"]).stock_assistant(model) is None
        ):
            raise ValueError(f"Comparing with {self.mode!r} needs a draft model, not a head.")
        if self.mode == "draft":
            return functools.partial(draft["assistant_model"].generate)
        return functools.partial(stock_generate(model), **arguments)


def choose_contenders(
    budgets: Sequence[Divergence],
    compare: Sequence[str],
    has_draft: bool,
    profile: Any = None,
    base: Method | None = None,
    methods: Mapping[str, Method] | None = None,
) -> list[Contender]:
    """Plain decoding, the peers in `compare`, `base` at each budget, and the user's `methods`."""
    for name in compare:
        if name not in (known := [*_PEERS, *ABLATIONS, *_VARIANTS]):
            raise ValueError(f"Cannot compare with {name!r}. Choose from {', '.join(known)}.")
        if name not in ("lookup", "no-buckets", *_VARIANTS) and not has_draft:
            raise ValueError(f"Comparing with {name!r} needs a draft.")
        if name in ABLATIONS and ABLATIONS[name].needs_budget and not any(budgets):
            raise ValueError(f"Comparing with {name!r} needs a max_divergence above 0.")
    contenders = [Contender(PLAIN)]
    contenders += [Contender(name, None, _PEERS[name]) for name in _PEERS if name in compare]
    ours = functools.partial(Contender, arguments={"profile": profile})
    for budget in dict.fromkeys(budgets):
        text, method = divergence_text(budget), (base or Method()).changed(max_divergence=budget)
        mode, written = f"ahsd {text}", f'"{text}"' if budget == BALANCED else text
        contenders.append(ours(mode, method, setting=f"max_divergence={written}"))
        contenders += [
            ours(f"{mode} {name}", method.changed(**each.settings), ablation=name)
            for name, each in ABLATIONS.items()
            if name in compare and (budget or not each.needs_budget)
        ]
    for name, method in (methods or {}).items():
        contenders.append(ours(name, method, setting=f"your method {name!r}"))
    contenders += [
        dataclasses.replace(each, variant=variant, setting=_with_variant(each.setting, flag))
        for variant, (modes, flag) in _VARIANTS.items()
        for each in contenders
        if variant in compare and ("ahsd" if each.method else each.mode) in modes
    ]
    names = [each.name for each in contenders]
    if taken := [name for name in names if names.count(name) > 1]:
        raise ValueError(f"The name {taken[0]!r} is taken. Give your method another.")
    return contenders


def _with_variant(setting: str | None, flag: str) -> str | None:
    return setting and f"{setting} with {flag}"


def build_variant(model: PreTrainedModel, kind: str | None) -> PreTrainedModel:
    """The target with packed or quantized weights, or with the float products of AHSD's passes."""
    if kind is None:
        return model
    if kind in PRECISIONS:
        pack_weights(variant := int8_copy(model), kind)
        return variant
    if kind == "packed":
        pack_weights(variant := copy.deepcopy(model))
        return variant
    if not takes_our_products(model):
        raise ValueError("'widened' is for a model in fp32, bf16 or fp16 on a CPU.")
    variant = shallow_copy(model, lambda _: True)
    for layer in float_layers(variant):
        swap_class(layer, PackedLinear, Conv1D)
    return variant
