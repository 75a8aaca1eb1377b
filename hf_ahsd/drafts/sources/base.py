"""The one type for what drafts. By itself it is lookup alone."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import torch
from transformers import PreTrainedModel

from hf_ahsd.config import AHSDConfig
from hf_ahsd.drafts.proposers.lookup import LookupProposer
from hf_ahsd.engine.memory import Kept
from hf_ahsd.engine.prefill import Reader
from hf_ahsd.engine.proposer import Proposer
from hf_ahsd.engine.schedule.depth_limit import DepthLimit
from hf_ahsd.engine.schedule.scheduler import Scheduler
from hf_ahsd.engine.sequence.estimator import AcceptanceEstimator
from hf_ahsd.executor.compiled.compiler import Compiler
from hf_ahsd.executor.kv.prefixes import PrefixCache
from hf_ahsd.executor.prompt import Prompt
from hf_ahsd.executor.runners.base import ModelRunner, RunnerKind
from hf_ahsd.executor.runners.slots import Forward
from hf_ahsd.kernels.cache_specs import Features
from hf_ahsd.kernels.timings.curves import PassCost

#: `generate`, with the model and perhaps some arguments bound.
Generate = Callable[..., object]


@dataclass(frozen=True, kw_only=True)
class Assembly:
    """The parts of a speculator that are there before its draft is built."""

    model: PreTrainedModel
    target: ModelRunner
    target_cost: PassCost
    #: From a profile. With None, it is estimated.
    draft_cost: PassCost | None
    config: AHSDConfig
    depth_limit: DepthLimit
    device: torch.device
    slots: int
    has_many_rows: bool
    #: The runner that the plan names for the draft, and the most tokens that it reads in a step.
    runner: RunnerKind
    chunk_size: int
    #: The prepared call, if the speculator is bound to one.
    prompt: Prompt | None
    prefix_cache: PrefixCache | None
    #: What tells this draft's states in that cache from any other's.
    weights: object
    #: Whether its states are to live as long as a cache that the caller may bring back.
    follows_chat: bool
    #: Up to this length, layers with a window keep the whole text.
    keeps_all_up_to: int
    #: If the target's passes are compiled.
    compiler: Compiler | None


class Drafting(NamedTuple):
    """The parts of a speculator that a source of drafts brings."""

    proposer: Proposer
    scheduler: Scheduler
    reader: Reader | None = None


@dataclass(frozen=True)
class DraftSource:
    """What drafts for a call. It checks itself, builds its parts, and knows its cost and memory.

    Two sources are equal if they hold the same objects, so it can be part of a spec.
    """

    #: What a message calls it. Lookup needs no mention.
    noun: ClassVar[str | None] = None
    #: Whether it offers several guesses at one position, and leaves room for lookup's.
    branches: ClassVar[bool] = True
    #: Settings of `generate` that ask for it, and that transformers itself could not follow.
    replaces: ClassVar[Mapping[str, object]] = {}
    #: Whether its weights are made from the target's, so that it goes stale when they change.
    copies_target: ClassVar[bool] = False
    #: Whether it reads the text into a cache of its own, which is worth keeping between turns.
    reads_text: ClassVar[bool] = False
    #: For its probabilities. It changes none of its choices.
    temperature: ClassVar[float] = 1.0
    advice_if_costly: ClassVar[str] = (
        "Use a smaller draft, and check that target and draft are not swapped."
    )

    @property
    def module(self) -> PreTrainedModel | None:
        """The weights that it brings beside the target's."""
        return None

    @property
    def language_model(self) -> PreTrainedModel | None:
        """The draft's model, if that can write without the target."""
        return None

    @property
    def reads_target_outputs(self) -> bool:
        """Whether it needs what the target's own forward returns, and so one unpadded chain."""
        return False

    @property
    def follows_one_text(self) -> bool:
        """Whether it keeps state about one call, so that no other may share its speculator."""
        return False

    def check(self, target: PreTrainedModel, config: AHSDConfig) -> None:
        """Raises ValueError if it can never draft for this target."""

    def check_call(self, target: PreTrainedModel) -> None:
        """Raises `Unsupported` if the engine cannot run it."""

    def runner_for(self, prompt: Prompt, config: AHSDConfig) -> RunnerKind:
        """The most capable runner for it in a prepared call. It may raise `Unsupported`."""
        return "slots"

    def features(self, target: PreTrainedModel) -> Features | None:
        """The inputs of the target's layers that it reads."""
        return None

    def prior(self) -> AcceptanceEstimator:
        """What a row believes about its guesses before the first verdict."""
        return AcceptanceEstimator()

    def build(self, assembly: Assembly) -> Drafting:
        config = assembly.config
        scheduler = Scheduler(assembly.target, assembly.target_cost, config, assembly.depth_limit)
        return Drafting(LookupProposer(config.lookup), scheduler)

    def cost(self, target: PreTrainedModel, config: AHSDConfig) -> PassCost | None:
        """An estimate of its pass, if it runs any that we can foresee."""
        return None

    def forward(self, target: PreTrainedModel, config: AHSDConfig) -> Forward | None:
        """The draft's forward, if that can be run and timed without the target's passes."""
        return None

    def writer(self, target: PreTrainedModel) -> PreTrainedModel | None:
        """A model that makes its choices in the target's own tokens, to recount texts with."""
        return None

    def weight_bytes(self, target: PreTrainedModel, config: AHSDConfig | None) -> int:
        """The memory of its weights and their copies. With no config, transformers runs it."""
        return 0

    def cache_memory(
        self, target: PreTrainedModel, config: AHSDConfig, chunk_size: int
    ) -> tuple[list[Kept], PreTrainedModel | None]:
        """What its attention layers keep, and the model whose recurrent states count too."""
        return [], None

    def fresh(self) -> "DraftSource":
        """The same source for another text, so that the user's own is never used up."""
        return self

    def stock_assistant(self, target: PreTrainedModel) -> PreTrainedModel | None:
        """The model that stock assisted generation would roll back. None if it cannot use this."""
        return None

    def assisting(self, stock: Generate, target: PreTrainedModel, cap: int | None) -> Generate:
        """Stock `generate`, set up to draft with this."""
        raise NotImplementedError

    @property
    def tokenizers_differ(self) -> bool:
        return False
