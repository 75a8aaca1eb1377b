"""Drafts that guess from the hidden states which the target's passes leave behind."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar, cast

from torch import nn
from transformers import PreTrainedModel

from hf_ahsd.config import AHSDConfig
from hf_ahsd.drafts.heads.block_runner import BlockForward, BlockRunner
from hf_ahsd.drafts.heads.output import plan_cut
from hf_ahsd.drafts.heads.runner import HeadRunner, SteppedForward
from hf_ahsd.drafts.proposers.block_head import BlockProposer
from hf_ahsd.drafts.sources.base import Assembly
from hf_ahsd.drafts.sources.models import SteppedDraft
from hf_ahsd.engine.proposer import Proposer
from hf_ahsd.executor.compiled.compiler import Compiler
from hf_ahsd.executor.costs import PassMethod, estimate_cost
from hf_ahsd.executor.model.info import UNBOUNDED, model_info
from hf_ahsd.executor.prompt import Prompt
from hf_ahsd.executor.runners.base import ModelRunner, RunnerKind
from hf_ahsd.executor.runners.prefill import features_of
from hf_ahsd.kernels.cache_specs import Features
from hf_ahsd.kernels.library import load_core
from hf_ahsd.kernels.timings.curves import BlockCosts, Costs, PassCost
from hf_ahsd.quantize.quantizing import quantizable_weights
from hf_ahsd.support.model_kinds import unwrap
from hf_ahsd.support.workload import Workload

_ROWS = (1, 2, 4, 8, 32)  # at which a block head's pass is estimated


@dataclass(frozen=True)
class HeadDraft(SteppedDraft):
    """A head that guesses one token further with each pass."""

    head: PreTrainedModel

    replaces: ClassVar[Mapping[str, object]] = {"use_mtp": True}

    @property
    def module(self) -> PreTrainedModel:
        return self.head

    def check(self, target: PreTrainedModel, config: AHSDConfig) -> None:
        self.features(unwrap(target))  # which raises if it does not fit

    def features(self, target: PreTrainedModel) -> Features:
        return Features(self.head.feature_layers(target), model_info(target).config.hidden_size)

    def runner_for(self, prompt: Prompt, config: AHSDConfig) -> RunnerKind:
        return "slots"

    def forward(self, target: PreTrainedModel, config: AHSDConfig) -> None:
        return None

    def weight_bytes(self, target: PreTrainedModel, config: AHSDConfig | None) -> int:
        own = sum(weight.nbytes for weight in self.head.parameters())
        has_copy = config is not None and self._method(target, config).int8_copy
        return own + (Workload.of(self.head).weights if has_copy else 0)

    def _method(self, target: PreTrainedModel, config: AHSDConfig) -> PassMethod:
        wanted, on_cpu = config.draft_precision, self.head.device.type == "cpu"
        if wanted == "int8" and not on_cpu:
            raise ValueError("draft_precision='int8' needs a draft on a CPU. Use 'auto'.")
        takes_int8 = wanted == "int8" or (wanted == "auto" and on_cpu and load_core() is not None)
        return PassMethod("lean", int8_copy=takes_int8 and bool(quantizable_weights(self.head)))

    def _runner(self, assembly: Assembly, method: PassMethod) -> ModelRunner:
        forward = SteppedForward(self.head, method, assembly.model, features_of(assembly.target))
        return HeadRunner(forward, assembly.slots, _compiler(assembly, method))

    def _obstacle(self, draft: PreTrainedModel, runner: RunnerKind) -> None:
        return None

    def _context(self, assembly: Assembly, runner: ModelRunner) -> int:
        return UNBOUNDED

    def _cost(self, target: PreTrainedModel, method: PassMethod) -> PassCost:
        output = self._likely_rows(self.head.lm_head or target.get_output_embeddings(), target)
        layers = Workload.of_parts([self.head.fc, self.head.layers])
        return estimate_cost(self.head, method, layers + output)

    def _likely_rows(self, layer: nn.Module, target: PreTrainedModel) -> Workload:
        """The work on a layer with an output for each token."""
        whole, cut = Workload.of_parts([layer]), plan_cut(self.head, target)
        return whole if cut is None else whole.cut_to(cut.common / model_info(target).vocabulary)


@dataclass(frozen=True)
class BlockHeadDraft(HeadDraft):
    """A head that writes a whole block in one pass."""

    replaces: ClassVar[Mapping[str, object]] = {"speculation_type": "dflash"}

    def _runner(self, assembly: Assembly, method: PassMethod) -> ModelRunner:
        forward = BlockForward(self.head, method, assembly.model, features_of(assembly.target))
        return BlockRunner(forward, assembly.slots, _compiler(assembly, method))

    def _proposer(self, assembly: Assembly, runner: ModelRunner) -> Proposer:
        return BlockProposer(cast(BlockRunner, runner), assembly.device)

    def _cost(self, target: PreTrainedModel, method: PassMethod) -> PassCost:
        by_tokens = super()._cost(target, method)
        times = tuple(by_tokens(rows * self.head.config.block_size) for rows in _ROWS)
        return dataclasses.replace(by_tokens, tokens=_ROWS, milliseconds=times)

    def _costs(self, assembly: Assembly, method: PassMethod) -> Costs:
        head, target = self.head, assembly.model
        own = self._cost(target, method)
        # A profile has timed the pass alone, so the other two keep their ratios to that.
        scale = 1.0 if assembly.draft_cost is None else assembly.draft_cost(1) / own(1)

        def estimate(workload: Workload) -> PassCost:
            cost = estimate_cost(head, method, workload, layers=0)
            return PassCost(cost.tokens, tuple(scale * time for time in cost.milliseconds))

        step = Workload.of_parts([head.candidate_selector])
        if head.markov_head is not None:
            step += self._likely_rows(head.markov_head.markov_w2, target)
        projections = [each for layer in head.layers for each in (layer.k_proj, layer.v_proj)]
        context = Workload.of_parts([head.fc, *projections])
        first = assembly.draft_cost or own
        return BlockCosts(
            assembly.target_cost, first, head.reach, estimate(step), estimate(context)
        )


def _compiler(assembly: Assembly, method: PassMethod) -> Compiler | None:
    return assembly.compiler if method.forward == "compiled" else None
