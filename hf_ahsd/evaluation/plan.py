"""What a run is asked to do, checked before any model loads."""

import copy
import dataclasses
import itertools
import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from transformers import PreTrainedModel

from hf_ahsd.config import (
    PRECISIONS,
    SELF_DRAFT,
    USUAL_BUDGETS,
    Divergence,
    check_count,
    check_divergence,
)
from hf_ahsd.evaluation.contenders import Contender, choose_contenders
from hf_ahsd.evaluation.methods import Method
from hf_ahsd.evaluation.metrics import TaskScorer
from hf_ahsd.evaluation.suites import SUITES, read_suite
from hf_ahsd.executor.profile import Profile
from hf_ahsd.frontend.planning.settings import as_config
from hf_ahsd.io.data.examples import Example
from hf_ahsd.io.data.reader import Source, read_examples
from hf_ahsd.io.loading.setup import Setup
from hf_ahsd.io.loading.target import load_target

_NEED_A_SECOND_MODEL = {"assisted", "ensemble", "draft", "stock-draft", *PRECISIONS}


@dataclass(frozen=True, kw_only=True)
class Plan(Setup):
    """The options of `hf-ahsd eval`, under the same names."""

    #: As `Source` takes it.
    data: object = None
    suite: str | None = None
    prompt_column: str | None = None
    reference_column: str | None = None
    system_column: str | None = None
    template: str | None = None
    limit: int | None = None
    per_category: int | None = None
    split: str | None = None
    subset: str | None = None
    encoding: str | None = None

    #: By default the usual ones, or exact mode and the one that `ahsd_config` has.
    max_divergence: Sequence[Divergence] = ()
    max_regret: float | None = None
    #: These apply at each of the budgets.
    gate: object = None
    candidate_generator: Any = None
    ahsd_config: Any = None
    #: Further contenders by their names, as `Method.of` takes them.
    methods: Mapping[str, Any] | None = None
    compare: Sequence[str] = ()
    profile: str | os.PathLike[str] | None = None
    batch_size: int = 1
    metric: Sequence[Any] = ()
    parses: Sequence[str] = ()
    recount_dtype: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("max_divergence", "compare", "metric", "parses"):
            if isinstance(value := getattr(self, name), str | int | float) or (
                callable(value) or hasattr(value, "compute")
            ):
                object.__setattr__(self, name, (value,))
        if not len(self.max_divergence):
            own = as_config(self.ahsd_config).max_divergence
            object.__setattr__(self, "max_divergence", USUAL_BUDGETS if own is None else (0, own))
        for budget in self.max_divergence:
            check_divergence(budget)
        for name in ("limit", "per_category", "batch_size"):
            if getattr(self, name) is not None:
                check_count(name, getattr(self, name))
        if self.target_precision and (
            variants := {*PRECISIONS, "packed", "widened"} & set(self.compare)
        ):
            raise ValueError(f"Comparing with {min(variants)!r} needs the target's own precision.")
        if self.draft == SELF_DRAFT and (names := _NEED_A_SECOND_MODEL & set(self.compare)):
            raise ValueError(f"Comparing with {min(names)!r} needs a draft other than `self`.")
        if "no-buckets" in self.compare and self.batch_size == 1:
            raise ValueError("Comparing with 'no-buckets' needs a batch size above 1.")
        if self.suite is not None and self.suite not in SUITES:
            raise ValueError(f"Unknown suite {self.suite!r}. Choose from {', '.join(SUITES)}.")
        if self.suite is None and self.data is None:
            raise ValueError("Give --data, --suite or both.")

    def base_method(self) -> Method:
        parts = ("gate", "candidate_generator", "ahsd_config", "max_regret")
        return Method.of({name: getattr(self, name) for name in parts})

    def contenders(self, profile: Profile | None) -> list[Contender]:
        """They all get the pair's draft, so the profile must bring none."""
        named = self.methods or {}
        if not (isinstance(named, Mapping) and all(type(k) is str and k.strip() for k in named)):
            raise ValueError('methods must be a dict by name, such as {"mine": MyGate()}.')
        return choose_contenders(
            self.max_divergence,
            self.compare,
            self.draft is not None,
            profile and profile.without_winner(),
            self.base_method(),
            {name: Method.of(given) for name, given in named.items()},
        )

    def examples(self) -> list[Example]:
        source = Source.from_options(vars(self))
        if self.per_category:  # the limit applies after the choice
            source = dataclasses.replace(source, limit=None)
        examples = read_suite(self.suite, source) if self.suite else read_examples(source)
        if all(example.error for example in examples):
            raise ValueError(f"No row of the data can be run. In the first, {examples[0].error}.")
        seen: dict[str | None, itertools.count[int]] = defaultdict(itertools.count)
        most = self.per_category or len(examples)
        return [each for each in examples if next(seen[each.category]) < most][: self.limit]

    def scorer(self, examples: Sequence[Example]) -> TaskScorer:
        references = {each for example in examples for each in example.references}
        metrics = self.metric or (SUITES[self.suite].metrics if self.suite else ())
        usual = ("rouge", "chrf") if references else ()
        return TaskScorer(metrics or usual, self.parses, references)

    def load_judge(self, model: PreTrainedModel) -> PreTrainedModel:
        """A second copy with the original weights, if the target itself is not to judge."""
        if not (self.recount_dtype or self.target_precision):
            return None
        if isinstance(self.model, str):
            return load_target(self, self.recount_dtype or self.dtype, model.device)
        return copy.deepcopy(model).to(getattr(torch, str(self.recount_dtype)))
