"""The user's own ways of decoding: a gate, a candidate generator and finer settings."""

import dataclasses
import inspect
import secrets
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from datasets.fingerprint import Hasher

from hf_ahsd.config import IMPLIED_BUDGET, AHSDConfig
from hf_ahsd.drafts.proposers.generator import copy_generator
from hf_ahsd.engine.accept.gate import is_gate
from hf_ahsd.frontend.planning.settings import as_config, check_gate, check_generator
from hf_ahsd.support.aliases import Json, Keywords
from hf_ahsd.support.model_copies import copy_beside_models

_PARTS = ("gate", "candidate_generator", "ahsd_config", "max_divergence", "max_regret")
_NOT_THE_USERS = ("__main__", "abc", "builtins", "hf_ahsd", "torch", "transformers")


@dataclass(frozen=True)
class Method:
    config: AHSDConfig = field(default_factory=AHSDConfig)
    gate: Any = None
    generator: Any = None

    @classmethod
    def of(cls, given: Any) -> "Method":
        """A method from a dict of `generate`'s arguments, or from one gate, generator or config."""
        if isinstance(given, AHSDConfig):
            given = {"ahsd_config": given}
        elif not isinstance(given, Mapping):
            given = {"candidate_generator" if hasattr(given, "get_candidates") else "gate": given}
        if unknown := given.keys() - _PARTS:
            raise ValueError(f"A method has no `{min(unknown)}`. It takes {', '.join(_PARTS)}.")
        check_gate(gate := given.get("gate"))
        check_generator(generator := given.get("candidate_generator"))
        limits = {name: given[name] for name in _PARTS[3:] if given.get(name) is not None}
        config = dataclasses.replace(as_config(given.get("ahsd_config")), **limits)
        if gate is not None and config.max_divergence is None:
            config = dataclasses.replace(config, max_divergence=IMPLIED_BUDGET)
        return cls(config, gate, generator)

    def changed(self, **settings: Any) -> "Method":
        return dataclasses.replace(self, config=dataclasses.replace(self.config, **settings))

    def arguments(self) -> Keywords:
        """The arguments of one call.

        They are copies, so that each example meets the same method.
        """
        arguments = {"ahsd_config": dataclasses.replace(self.config, trace=True)}
        if self.gate is not None:
            arguments["gate"] = _without_record(self.gate)
        if self.generator is not None:
            arguments["candidate_generator"] = copy_generator(self.generator)
        return arguments

    def fingerprint(self) -> Json:
        """A value that changes with the settings, and with the user's code and its state."""
        usual = vars(AHSDConfig(max_divergence=self.config.max_divergence))
        found = {name: value for name, value in vars(self.config).items() if value != usual[name]}
        own = {"gate": self.gate, "generator": self.generator}
        found |= {name: _hash(each) for name, each in own.items() if each is not None}
        return found | {"limits": [self.config.budget, self.config.regret_budget]}


def _without_record(gate: Any) -> Any:
    return copy_beside_models(gate, {id(gate.confidences): [], id(gate.decisions): []})


def _hash(own: Any) -> str:
    """Pickles hold the code of a notebook's classes, but only the names of a module's."""
    classes = [c for c in type(own).__mro__ if c.__module__.partition(".")[0] not in _NOT_THE_USERS]
    try:
        sources = [Path(inspect.getfile(each)).read_bytes() for each in classes]
        return str(Hasher.hash([_without_record(own) if is_gate(own) else own, sources]))
    except Exception:  # it cannot be told from another, so it runs every time
        return secrets.token_hex(8)
