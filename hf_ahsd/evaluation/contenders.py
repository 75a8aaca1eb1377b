"""The ways of decoding that a run compares."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from hf_ahsd.config import AHSDConfig
from hf_ahsd.data.pair import Pair
from hf_ahsd.integration.entry import generate

PLAIN = "plain"

_PEERS: dict[str, dict[str, Any]] = {
    "assisted": {},
    "lookup": {"prompt_lookup_num_tokens": 10},
    "ensemble": {"assistant_ensemble_weight": 0.7},
    "draft": {},
}
_ABLATIONS: dict[str, dict[str, Any]] = {
    "bypass-only": {"relax": False},
    "relax-only": {"bypass": False},
    "fixed-threshold": {"fixed_threshold": 0.9},
    "no-siblings": {"siblings": False},
    "no-lookup": {"lookup": False},
    "stock-draft": {"draft_precision": "stock"},
}


@dataclass(frozen=True)
class Contender:
    name: str
    #: Set for AHSD, and None for the modes that transformers ships.
    config: AHSDConfig | None = None
    arguments: dict[str, Any] = field(default_factory=dict)

    @property
    def uses_draft(self) -> bool:
        return self.name not in (PLAIN, "lookup")

    @property
    def takes_batches(self) -> bool:
        return self.config is not None or self.name in (PLAIN, "draft")

    def bind(self, pair: Pair) -> Callable[..., Any]:
        """A function that takes the arguments of `generate`."""
        if self.name == "draft":
            return functools.partial(pair.draft.generate)
        arguments = self.arguments | ({"assistant_model": pair.draft} if self.uses_draft else {})
        if self.config is None:
            return functools.partial(pair.model.generate, **arguments)
        return functools.partial(generate, pair.model, ahsd_config=self.config, **arguments)


def choose_contenders(
    budgets: Sequence[float], compare: Sequence[str], has_draft: bool, profile: Any = None
) -> list[Contender]:
    """Plain greedy, the peers named in `compare`, and AHSD with its ablations at each budget."""
    for name in compare:
        if name not in _PEERS | _ABLATIONS:
            raise ValueError(
                f"Cannot compare with {name!r}. Choose from {', '.join(_PEERS | _ABLATIONS)}."
            )
        if name != "lookup" and not has_draft:
            raise ValueError(f"Comparing with {name!r} needs a draft.")
    contenders = [Contender(PLAIN)]
    contenders += [Contender(name, None, _PEERS[name]) for name in _PEERS if name in compare]
    variants: dict[str, dict[str, Any]] = {"": {}}
    variants |= {f" {name}": _ABLATIONS[name] for name in _ABLATIONS if name in compare}
    for budget in dict.fromkeys(budgets):
        config = AHSDConfig(max_divergence=budget, trace=True)
        contenders += [
            Contender(
                f"ahsd {budget:g}{suffix}",
                dataclasses.replace(config, **changes),
                {"profile": profile},
            )
            for suffix, changes in variants.items()
        ]
    return contenders
