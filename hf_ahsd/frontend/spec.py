"""The spec of a speculator: all that it is built from, and so the key by which calls share it."""

import functools
import warnings
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from transformers import PreTrainedModel

from hf_ahsd.config import AHSDConfig
from hf_ahsd.drafts.sources.base import Assembly, DraftSource
from hf_ahsd.engine.memory import Footprint, Kept, kept_by, recurrent_bytes
from hf_ahsd.engine.prefill import Prefiller, Reader
from hf_ahsd.engine.schedule.depth_limit import DepthLimit
from hf_ahsd.engine.speculator import Speculator
from hf_ahsd.executor.compiled.compiler import Compiler
from hf_ahsd.executor.compiled.forward import CompiledForward
from hf_ahsd.executor.compiled.shapes import PaddedCost
from hf_ahsd.executor.costs import PassMethod, estimate_cost
from hf_ahsd.executor.features import ColumnFeatures
from hf_ahsd.executor.forward.selection import best_forward, runs_in_core, suits_core
from hf_ahsd.executor.forward.stock import stock_forward
from hf_ahsd.executor.kv.prefixes import PrefixCache
from hf_ahsd.executor.model.fingerprint import fingerprint_of
from hf_ahsd.executor.model.info import model_info
from hf_ahsd.executor.model.stock_code import has_hidden_state
from hf_ahsd.executor.prompt import Prompt
from hf_ahsd.executor.runners.base import ModelRunner, RunnerKind
from hf_ahsd.executor.runners.chain import ChainRunner
from hf_ahsd.executor.runners.prefill import PrefillRunner
from hf_ahsd.executor.runners.sharing import SharingRunner
from hf_ahsd.executor.runners.slots import Forward, SlotRunner
from hf_ahsd.frontend.planning.plan import ExecutionPlan
from hf_ahsd.kernels.timings.curves import Costs, PassCost
from hf_ahsd.quantize.layers import quantized_layers
from hf_ahsd.support.arithmetic import ceil_div
from hf_ahsd.support.model_kinds import unwrap

# A chunk bounds the mask and the activations. A CPU's products are at full speed well below its
# figure, where an accelerator needs thousands of tokens. Other calls wait for each one.
_CPU_CHUNK, _ACCELERATOR_CHUNK = 512, 4096
_SHARED_CPU_CHUNK, _SHARED_ACCELERATOR_CHUNK = 144, 2048
_THREADS_PER_CHUNK = 4
_HOOKED = (
    "AHSD does not use the prefix cache for this model, because a hook or a patched forward could "
    "change its keys and values unseen."
)


class Weights(NamedTuple):
    """What tells the states of this target and this draft from those of any others."""

    target: object = None
    draft: object = None
    #: Whether equal weights are sure to give equal states.
    are_known: bool = True


@dataclass(frozen=True, eq=False)
class Binding:
    """What ties a speculator to one call. No two are equal."""

    prompt: Prompt | None
    has_many_rows: bool
    #: Whether the draft's states are to live as long as a cache that the caller may bring back.
    follows_chat: bool
    #: Takes the target's place, to try a draft on a text that is known.
    stand_in: ModelRunner | None


@dataclass(frozen=True, kw_only=True)
class SpeculatorSpec:
    """`build` reads nothing but these fields, so that equal specs give like speculators."""

    model: PreTrainedModel
    source: DraftSource
    target_runner: RunnerKind
    draft_runner: RunnerKind
    device: torch.device
    slots: int
    #: Only the switches that shape blocks and drafts. A budget belongs to a request.
    config: AHSDConfig
    depth_limit: DepthLimit
    compiler: Compiler | None
    #: With None, they are estimated from this machine's timings.
    costs: Costs | None
    #: The most tokens that the target and the draft read in one step.
    chunk_sizes: tuple[int, int]
    prefix_cache: PrefixCache | None
    #: Up to this length, layers with a window keep the whole text.
    keeps_all_up_to: int
    weights: Weights
    #: Those of the thread that asked. Another thread may build it and run it.
    in_inference_mode: bool
    threads: int
    binding: Binding | None
    footprint: Footprint | None = field(compare=False)

    @property
    def vocabulary(self) -> int:
        return model_info(self.model).vocabulary

    @property
    def outlasts_call(self) -> bool:
        return self.binding is None

    def build(self) -> Speculator:
        binding = self.binding or Binding(None, False, False, None)
        target = binding.stand_in or self._target(binding.prompt)
        assembly = Assembly(
            model=self.model,
            target=target,
            target_cost=self._target_cost(target),
            draft_cost=self.costs.draft if self.costs else None,
            config=self.config,
            depth_limit=self.depth_limit,
            device=self.device,
            slots=self.slots,
            has_many_rows=binding.has_many_rows,
            runner=self.draft_runner,
            chunk_size=self.chunk_sizes[1],
            prompt=binding.prompt,
            prefix_cache=self.prefix_cache,
            weights=self.weights.draft,
            follows_chat=binding.follows_chat,
            keeps_all_up_to=self.keeps_all_up_to,
            compiler=self.compiler,
        )
        proposer, scheduler, draft_reader = self.source.build(assembly)
        prefiller = Prefiller(Reader(target, self.chunk_sizes[0]), draft_reader)
        return Speculator(
            scheduler,
            proposer,
            target,
            prefiller,
            self.depth_limit,
            self.device,
            self.in_inference_mode,
        )

    def _target_cost(self, target: ModelRunner) -> PassCost:
        method = PassMethod("core" if runs_in_core(target) else "stock")
        if self.compiler is not None:
            method = PassMethod("compiled")
        cost = self.costs.target if self.costs else estimate_cost(self.model, method)
        return cost if self.compiler is None else PaddedCost.of(cost, self.slots)

    def _forward(self) -> Forward:
        if self.compiler is None:
            return best_forward(self.model)
        return CompiledForward(stock_forward(self.model), self.model, self.compiler)

    def _target(self, prompt: Prompt | None) -> ModelRunner:
        features = self.source.features(self.model)
        inner: SlotRunner | ChainRunner
        if self.target_runner == "chain":
            inner = ChainRunner(
                features and ColumnFeatures(self.model, features.layers, self.device)
            )
        else:
            forward = self._forward()
            if self.target_runner == "slots":
                cache = self.prefix_cache if self.weights.are_known else None
                method = features, self.compiler is None, type(forward).__name__
                fingerprint = functools.partial(fingerprint_of, self.model, *method)
                weights = method, self.weights.target
                prefixes = cache.for_weights(weights, fingerprint) if cache else None
                inner = SharingRunner(forward, self.slots, features, prefixes, is_target=True)
            else:  # equal tokens may stand for other images or sounds, so nothing is shared
                inner = SlotRunner(forward, self.slots, features)
            inner.keeps_all_up_to = self.keeps_all_up_to
        if prompt is None or self.target_runner == "slots":
            return inner
        return PrefillRunner(inner, lambda _: prompt)


def spec_for(plan: ExecutionPlan, slots: int = 1, has_many_rows: bool = False) -> SpeculatorSpec:
    """The spec for a plan. It reads the weights in the caller's thread, so that no row waits."""
    settings, config, chunk_sizes = plan.settings, plan.settings.config, _chunk_sizes(plan)
    follows_chat = _follows_chat(plan)
    can_be_shared = settings.shared is not None and plan.admits_any_time and plan.stand_in is None
    binding = None
    if not can_be_shared or follows_chat or settings.source.follows_one_text:
        binding = Binding(plan.prompt, has_many_rows, follows_chat, plan.stand_in)
    keeps_all_up_to = _longest_whole_text(plan, slots)
    has_limit = settings.max_kv_memory is not None
    return SpeculatorSpec(
        model=plan.model,
        source=settings.source,
        target_runner=plan.target,
        draft_runner=plan.draft,
        device=plan.device,
        slots=slots,
        config=AHSDConfig(
            adaptive_blocks=config.adaptive_blocks,
            # A compiled pass covers all the rows, so there is nothing to gain by splitting one.
            block_buckets=config.block_buckets and plan.compiler is None,
            lookup=config.lookup,
            draft_precision=config.draft_precision,
        ),
        depth_limit=_depth_limit(plan),
        compiler=plan.compiler,
        costs=settings.costs,
        chunk_sizes=chunk_sizes,
        prefix_cache=settings.prefix_cache,
        keeps_all_up_to=keeps_all_up_to,
        weights=_identify_weights(plan),
        in_inference_mode=torch.is_inference_mode_enabled(),
        threads=torch.get_num_threads(),
        binding=binding,
        footprint=_footprint(plan, slots, max(chunk_sizes), keeps_all_up_to) if has_limit else None,
    )


def _follows_chat(plan: ExecutionPlan) -> bool:
    settings, prompt = plan.settings, plan.prompt
    if prompt is None or not settings.source.reads_text or settings.prefix_cache is not None:
        return False
    return prompt.shows_cache and (bool(prompt.past_length) or not settings.batches_calls)


def _identify_weights(plan: ExecutionPlan) -> Weights:
    """Only what outlasts a call needs them. Passes read the target's matrices where they lie."""
    shared, source = plan.settings.shared, plan.settings.source
    if shared is None:
        return Weights()
    keeps_states = shared.prefix_cache is not None
    if is_hooked := keeps_states and has_hidden_state(plan.model):
        warnings.warn(_HOOKED, stacklevel=2)
    target = shared.behaviour_of(plan.model, keeps_states or source.copies_target)
    draft = target if source.module is None else shared.behaviour_of(unwrap(source.module), True)
    return Weights(target, draft, not is_hooked)


def _chunk_sizes(plan: ExecutionPlan) -> tuple[int, int]:
    """The most tokens that the target and the draft read in one step."""
    on_cpu = plan.device.type == "cpu"
    usual = own = _CPU_CHUNK if on_cpu else _ACCELERATOR_CHUNK
    if plan.settings.batches_calls:
        # More threads read more tokens in the time for which running answers can be held up.
        on_these_threads = _SHARED_CPU_CHUNK * ceil_div(torch.get_num_threads(), _THREADS_PER_CHUNK)
        own = min(on_these_threads, usual) if on_cpu else _SHARED_ACCELERATOR_CHUNK
    own = plan.generation_config.prefill_chunk_size or own
    return own, usual


def _depth_limit(plan: ExecutionPlan) -> DepthLimit:
    info, max_block = model_info(plan.model), plan.settings.max_block
    if plan.prompt is None or plan.takes_trees:
        return DepthLimit(max_block, info.context, prefills=not plan.admits_any_time)
    width = plan.prompt.mask.shape[1]
    return DepthLimit(max_block, info.context, True, width, info.stepwise, plan.written_before)


def _longest_whole_text(plan: ExecutionPlan, slots: int) -> int:
    """Later prompts may part from a text anywhere, so it stays whole if it can be cached."""
    if (cache := plan.settings.prefix_cache) is None:
        return 0
    room = cache.most_bytes
    if (limit := plan.settings.max_kv_memory) is not None:
        room = min(room, limit // (2 * slots))
    numbers = sum(layer.numbers_per_token for layer in model_info(plan.model).key_values)
    return int(room // max(numbers * plan.model.dtype.itemsize, 1))


def _footprint(plan: ExecutionPlan, slots: int, chunk_size: int, keeps_all_up_to: int) -> Footprint:
    """What the keys and values will take, worked out before any pass has run."""
    model, settings = plan.model, plan.settings
    in_core = plan.target != "chain" and plan.compiler is None and suits_core(model)
    layers = kept_by(model, in_core, bool(quantized_layers(model)), chunk_size)
    if (features := settings.source.features(model)) is not None:
        layers.append(Kept(features.numbers_per_token * model.dtype.itemsize, None, not in_core))
    drafts_layers, draft = settings.source.cache_memory(model, settings.config, chunk_size)
    per_row = sum(
        recurrent_bytes(each, settings.max_block, settings.prefix_cache)
        for each in (model, draft)
        if each is not None
    )
    pinned_slots = None if plan.compiler is None else slots
    lookahead = settings.max_block + 1
    return Footprint(layers + drafts_layers, lookahead, keeps_all_up_to, per_row, pinned_slots)
