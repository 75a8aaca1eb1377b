"""Drafts that come from one of transformers' `CandidateGenerator`s, a whole block at a time."""

import dataclasses
import functools
from dataclasses import dataclass
from types import SimpleNamespace

from transformers import LogitsProcessorList, PreTrainedModel
from transformers.generation.candidate_generator import CandidateGenerator

from hf_ahsd.config import DEFAULT_MAX_CHAIN, AHSDConfig
from hf_ahsd.drafts.proposers.generator import GeneratorProposer, copy_generator, forget_text
from hf_ahsd.drafts.sources.base import (
    Assembly,
    Drafting,
    DraftSource,
    Generate,
)
from hf_ahsd.drafts.sources.models import assisted_by
from hf_ahsd.engine.sampling.processors import is_stateless
from hf_ahsd.engine.schedule.scheduler import Scheduler
from hf_ahsd.executor.model.info import model_info
from hf_ahsd.support.compat import CANDIDATE_FACTORY
from hf_ahsd.support.model_copies import shallow_copy
from hf_ahsd.support.model_kinds import unwrap
from hf_ahsd.support.workload import resident_bytes

_SHIPPED_BLOCK = 6  # tokens a round, for a head whose config names no number


@dataclass(frozen=True)
class GeneratorDraft(DraftSource):
    """A candidate generator that the user has built."""

    generator: CandidateGenerator
    needs_outputs: bool = False

    noun = "candidate generator"
    branches = False

    @property
    def reads_target_outputs(self) -> bool:
        return self.needs_outputs

    @property
    def follows_one_text(self) -> bool:
        return True

    def build(self, assembly: Assembly) -> Drafting:
        vocabulary = model_info(assembly.model).vocabulary
        proposer = GeneratorProposer(
            self.generator, assembly.has_many_rows, vocabulary, assembly.device
        )
        if self.needs_outputs:
            proposer.draft_from_states_of(assembly.target)
        # The generator sizes its own blocks, so it is asked every round and they are kept whole.
        config = dataclasses.replace(assembly.config, adaptive_blocks=False, lookup=True)
        scheduler = Scheduler(assembly.target, assembly.target_cost, config, assembly.depth_limit)
        return Drafting(proposer, scheduler)

    def fresh(self) -> DraftSource:
        return dataclasses.replace(self, generator=copy_generator(self.generator))

    def stock_assistant(self, target: PreTrainedModel) -> PreTrainedModel | None:
        return target if unwrap(target) is target else None

    def assisting(self, stock: Generate, target: PreTrainedModel, cap: int | None) -> Generate:
        if not isinstance(stock, functools.partial):  # other code has replaced `generate`
            return stock
        forget_text(generator := self.generator)
        # The loop asks for it, but the base class has none.
        if not hasattr(generator, "num_drafting_tokens"):
            generator = SimpleNamespace(
                get_candidates=generator.get_candidates,
                update_candidate_strategy=generator.update_candidate_strategy,
                requires_model_outputs=getattr(generator, "requires_model_outputs", False),
                model_kwargs_overrides=getattr(generator, "model_kwargs_overrides", {}),
                num_drafting_tokens=DEFAULT_MAX_CHAIN,
            )
        copied = shallow_copy(target)
        setattr(copied, CANDIDATE_FACTORY, lambda **_: generator)
        # That number selects the assisted loop.
        return functools.partial(
            stock.func, copied, prompt_lookup_num_tokens=cap or DEFAULT_MAX_CHAIN
        )


@dataclass(frozen=True)
class ShippedDraft(DraftSource):
    """A head that transformers builds a generator for, such as Gemma 4's assistant."""

    #: None if the head is part of the target, as with `use_mtp`.
    model: PreTrainedModel | None

    noun = "draft"
    branches = False

    @property
    def module(self) -> PreTrainedModel | None:
        return self.model

    @property
    def reads_target_outputs(self) -> bool:
        return True

    @property
    def follows_one_text(self) -> bool:
        return True

    def build(self, assembly: Assembly) -> Drafting:
        prompt = assembly.prompt
        assert prompt is not None
        generator = getattr(prompt.model, CANDIDATE_FACTORY)(
            generation_config=prompt.config,
            input_ids=prompt.input_ids,
            inputs_tensor=prompt.source,
            logits_processor=LogitsProcessorList(filter(is_stateless, prompt.processors)),
            model_kwargs=prompt.inputs,
            assistant_model=self.model,
        )
        if getattr(generator, "num_assistant_tokens", 0) is None:
            generator.num_assistant_tokens = min(assembly.depth_limit.max_block, _SHIPPED_BLOCK)
        return GeneratorDraft(generator, needs_outputs=True).build(assembly)

    def weight_bytes(self, target: PreTrainedModel, config: AHSDConfig | None) -> int:
        return 0 if self.model is None else resident_bytes(self.model)

    def stock_assistant(self, target: PreTrainedModel) -> PreTrainedModel | None:
        return self.model

    def assisting(self, stock: Generate, target: PreTrainedModel, cap: int | None) -> Generate:
        return assisted_by(stock, self.model, cap)
