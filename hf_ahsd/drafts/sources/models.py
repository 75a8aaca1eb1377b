"""Drafts that the engine runs step by step: a small model, or the target's int8 copy."""

import copy
import functools
import weakref
from dataclasses import dataclass

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from hf_ahsd.config import AHSDConfig
from hf_ahsd.drafts.abridged import AbridgedRunner
from hf_ahsd.drafts.forward import (
    DraftForward,
    check_self_draft,
    draft_method,
    has_lean_form,
    kept_int8_copy,
)
from hf_ahsd.drafts.heads.checkpoint import BLOCK, EAGLE3, head_kind
from hf_ahsd.drafts.inputs import check_encoder, placeholders, prepare_for_draft, sees_media
from hf_ahsd.drafts.mapping.runner import MappedRunner, VocabularyMapping
from hf_ahsd.drafts.mapping.tokenizers import TokenizerMapping
from hf_ahsd.drafts.proposers.draft_model import ModelProposer
from hf_ahsd.drafts.proposers.lookup import LookupProposer
from hf_ahsd.drafts.sources.base import (
    Assembly,
    Drafting,
    DraftSource,
    Generate,
)
from hf_ahsd.engine.memory import Kept, kept_by
from hf_ahsd.engine.prefill import Reader
from hf_ahsd.engine.proposer import Proposer
from hf_ahsd.engine.schedule.draft_scheduler import DraftScheduler
from hf_ahsd.engine.sequence.estimator import AcceptanceEstimator
from hf_ahsd.executor.abilities import (
    Unsupported,
    is_tied_to_rows,
    runs_in_slots,
    unsupported_model,
    unsupported_runner,
)
from hf_ahsd.executor.compiled.compiler import obstacle_to_compiling
from hf_ahsd.executor.compiled.graphs import graphs_of
from hf_ahsd.executor.compiled.shapes import PaddedCost
from hf_ahsd.executor.costs import STOCK, PassMethod, estimate_cost
from hf_ahsd.executor.forward.selection import suits_core
from hf_ahsd.executor.kv.prefixes import PrefixCache, Prefixes
from hf_ahsd.executor.model.fingerprint import fingerprint_of
from hf_ahsd.executor.model.info import UNBOUNDED, model_info
from hf_ahsd.executor.prompt import Prompt
from hf_ahsd.executor.runners.base import ModelRunner, RunnerKind
from hf_ahsd.executor.runners.chain import ChainRunner
from hf_ahsd.executor.runners.prefill import PrefillRunner
from hf_ahsd.executor.runners.sharing import SharingRunner
from hf_ahsd.executor.runners.slots import Forward, SelfDraftRunner, SlotRunner
from hf_ahsd.kernels.timings.curves import Costs, PassCost
from hf_ahsd.quantize.layers import quantized_layers
from hf_ahsd.support.memo import Memo
from hf_ahsd.support.model_copies import shallow_copy
from hf_ahsd.support.model_kinds import has_cross_attention, unwrap
from hf_ahsd.support.workload import Workload, resident_bytes

#: The target's and the draft's. The target's is None if it was not given.
Tokenizers = tuple[PreTrainedTokenizerBase | None, PreTrainedTokenizerBase]

_MOST_VOCABULARY_PADDING = 1024  # models of one family pad their embeddings by a few hundred rows
#: By the caller's cache: the draft's states for the same chat.
_CHAT_STATES = Memo[PrefixCache]()


@dataclass(frozen=True)
class SteppedDraft(DraftSource):
    """A draft whose passes the scheduler plans one by one."""

    noun = "draft"

    def _network(self, target: PreTrainedModel) -> PreTrainedModel:
        """The model whose passes these are, or of which they run a copy."""
        return unwrap(self.module) or target

    def _method(self, target: PreTrainedModel, config: AHSDConfig) -> PassMethod:
        return draft_method(self._network(target), config, self.copies_target)

    def _runner(self, assembly: Assembly, method: PassMethod) -> ModelRunner:
        target, prompt, slots = assembly.model, assembly.prompt, assembly.slots
        draft = self._network(target)
        media = prompt is not None and sees_media(draft, prompt, self.tokenizers_differ)
        forward = DraftForward(draft, method, assembly.compiler)
        runner: ModelRunner
        if prompt is None or assembly.runner == "slots":
            runner = SharingRunner(forward, slots, prefixes=_prefixes(assembly, draft, method))
            runner.keeps_all_up_to = assembly.keeps_all_up_to
            # An accelerator reads a prompt in next to no time, and would only lose good guesses.
            is_planned = assembly.config.lookup and assembly.config.adaptive_blocks
            if is_planned and forward.device.type == "cpu" and not self.copies_target:
                runner = AbridgedRunner(runner)
        else:
            reader = kept_int8_copy(draft) if method.int8_copy else draft
            inner = ChainRunner() if assembly.runner == "chain" else SlotRunner(forward, slots)
            runner = PrefillRunner(
                inner, functools.partial(prepare_for_draft, reader, prompt, media)
            )
        sizes = model_info(target).vocabulary, model_info(draft).vocabulary
        mapping = self._mapping(sizes, set() if media else placeholders(target), assembly.runner)
        return (
            runner if mapping is None else MappedRunner(runner, mapping, model_info(draft).context)
        )

    def _mapping(
        self, sizes: tuple[int, int], unseen: set[int], runner: RunnerKind
    ) -> VocabularyMapping | None:
        return VocabularyMapping(*sizes, unseen) if unseen or sizes[0] != sizes[1] else None

    def _context(self, assembly: Assembly, runner: ModelRunner) -> int:
        # A draft that gets the text in its own tokens watches its own context.
        is_mapped = isinstance(runner, MappedRunner) and assembly.runner != "chain"
        return UNBOUNDED if is_mapped else model_info(self._network(assembly.model)).context

    def runner_for(self, prompt: Prompt, config: AHSDConfig) -> RunnerKind:
        draft = self._network(prompt.model)
        check_encoder(draft, prompt, self.tokenizers_differ)
        reads_more = has_cross_attention(draft) or sees_media(draft, prompt, self.tokenizers_differ)
        kind: RunnerKind = "prefilled slots" if reads_more else "slots"
        if not self.copies_target and is_tied_to_rows(draft, len(prompt.input_ids)):
            return "chain"
        if config.draft_precision != "stock":
            is_known = model_info(draft).is_tested and not self.copies_target
            # Our own forwards do not care which attention it was loaded with.
            if is_known and (suits_core(draft) or has_lean_form(draft)):
                return kind
            if runs_in_slots(draft, kind):
                return kind
        if not unsupported_runner(draft, kind):
            return kind
        if cause := unsupported_runner(draft, "chain"):
            raise Unsupported(f"the draft {cause}")
        return "chain"

    def build(self, assembly: Assembly) -> Drafting:
        config, method = assembly.config, self._method(assembly.model, assembly.config)
        if self._is_compiled(assembly):
            method = PassMethod("compiled")
        runner = self._runner(assembly, method)
        scheduler = DraftScheduler(
            assembly.target,
            runner,
            LookupProposer(config.lookup),
            self._costs(assembly, method),
            config,
            assembly.depth_limit,
            self._context(assembly, runner),
            assembly.chunk_size,
        )
        reader = Reader(runner, assembly.chunk_size)
        return Drafting(self._proposer(assembly, runner), scheduler, reader)

    def _proposer(self, assembly: Assembly, runner: ModelRunner) -> Proposer:
        return ModelProposer(runner, assembly.config.lookup, assembly.device)

    def _costs(self, assembly: Assembly, method: PassMethod) -> Costs:
        own = assembly.draft_cost or self._cost(assembly.model, method)
        is_padded = method.forward == "compiled"
        return Costs(assembly.target_cost, PaddedCost.of(own, assembly.slots) if is_padded else own)

    def _is_compiled(self, assembly: Assembly) -> bool:
        """It is, beside a compiled target. A copy in int8 has kernels of its own."""
        if assembly.compiler is None or self.copies_target:
            return False
        if assembly.config.draft_precision == "int8":
            return False
        draft = self._network(assembly.model)
        graphs = graphs_of(draft, assembly.compiler)
        if obstacle := obstacle_to_compiling(draft) or self._obstacle(draft, assembly.runner):
            graphs.say(f"it {obstacle}")
        return not (obstacle or graphs.failure)

    def _obstacle(self, draft: PreTrainedModel, runner: RunnerKind) -> str | None:
        """What keeps its own forward from running in KV slots."""
        return "cannot run in KV slots" if runner == "chain" else unsupported_runner(draft, runner)

    def cost(self, target: PreTrainedModel, config: AHSDConfig) -> PassCost:
        return self._cost(target, self._method(target, config))

    def _cost(self, target: PreTrainedModel, method: PassMethod) -> PassCost:
        return estimate_cost(self._network(target), method)

    def forward(self, target: PreTrainedModel, config: AHSDConfig) -> Forward | None:
        draft = self._network(target)
        if has_cross_attention(draft) or unsupported_runner(draft, "slots"):
            return None
        return DraftForward(draft, self._method(target, config))

    def cache_memory(
        self, target: PreTrainedModel, config: AHSDConfig, chunk_size: int
    ) -> tuple[list[Kept], PreTrainedModel]:
        draft, method = self._network(target), self._method(target, config)
        in_core = method.forward == "core"
        layers = kept_by(
            draft, in_core, method.int8_copy or bool(quantized_layers(draft)), chunk_size
        )
        # Off the core, a draft keeps all its tokens.
        return layers if in_core else [each._replace(most_tokens=None) for each in layers], draft


@dataclass(frozen=True)
class ModelDraft(SteppedDraft):
    """A smaller language model."""

    model: PreTrainedModel
    #: Only if they differ.
    tokenizers: Tokenizers | None = None

    reads_text = True

    @property
    def module(self) -> PreTrainedModel:
        return self.model

    @property
    def language_model(self) -> PreTrainedModel:
        return self.model

    @property
    def tokenizers_differ(self) -> bool:
        return self.tokenizers is not None

    def check(self, target: PreTrainedModel, config: AHSDConfig) -> None:
        if (kind := head_kind(vars(unwrap(self.model).config))) in (EAGLE3, BLOCK):
            raise ValueError(
                f"This draft is a head of the kind {kind}, and no language model. Load it with "
                "hf_ahsd.load_draft."
            )

    def check_call(self, target: PreTrainedModel) -> None:
        if self.tokenizers is None:
            sizes = [model_info(each).vocabulary for each in (target, self.model)]
            lacks_tokenizers = abs(sizes[0] - sizes[1]) > _MOST_VOCABULARY_PADDING
        else:
            lacks_tokenizers = self.tokenizers[0] is None
        if lacks_tokenizers:
            raise Unsupported(
                "the draft has a different tokenizer (pass `tokenizer` and `assistant_tokenizer`)"
            )
        if cause := unsupported_model(self.model):
            raise Unsupported(f"the draft {cause}")

    def _mapping(
        self, sizes: tuple[int, int], unseen: set[int], runner: RunnerKind
    ) -> VocabularyMapping | None:
        if self.tokenizers is None:
            return super()._mapping(sizes, unseen, runner)
        return TokenizerMapping(self.tokenizers, sizes, unseen, runner != "chain")

    def writer(self, target: PreTrainedModel) -> PreTrainedModel | None:
        return None if self.tokenizers_differ else self.model

    def weight_bytes(self, target: PreTrainedModel, config: AHSDConfig | None) -> int:
        draft = unwrap(self.model)
        method = STOCK if config is None else self._method(target, config)
        workload = Workload.of(draft)
        if method.int8_copy:
            return resident_bytes(draft) + workload.weights
        return resident_bytes(draft) + (workload.bytes if method.forward == "lean" else 0)

    def stock_assistant(self, target: PreTrainedModel) -> PreTrainedModel:
        return self.model

    def assisting(self, stock: Generate, target: PreTrainedModel, cap: int | None) -> Generate:
        return assisted_by(stock, self.model, cap)


@dataclass(frozen=True)
class SelfDraft(SteppedDraft):
    """An int8 copy of the target."""

    copies_target = True
    # The copy and its target disagree only where the best logits lie within rounding of each other.
    # At this temperature the copy's top probability reads as its chance of being right: 0.5 at a
    # tie, and 0.99 at a margin of 0.5 nats.
    temperature = 0.11
    advice_if_costly = "Int8 gains too little on this CPU, so pass a small draft model, or none."

    def check(self, target: PreTrainedModel, config: AHSDConfig) -> None:
        check_self_draft(target, config.draft_precision)

    def prior(self) -> AcceptanceEstimator:
        return AcceptanceEstimator.for_copy()

    def _runner(self, assembly: Assembly, method: PassMethod) -> ModelRunner:
        if assembly.runner == "slots" and isinstance(assembly.target, SlotRunner):
            forward = DraftForward(assembly.model, method)
            return SelfDraftRunner(forward, assembly.slots, assembly.target)
        return super()._runner(assembly, method)

    def writer(self, target: PreTrainedModel) -> PreTrainedModel:
        return kept_int8_copy(target)

    def weight_bytes(self, target: PreTrainedModel, config: AHSDConfig | None) -> int:
        return Workload.of(target).weights


def assisted_by(stock: Generate, draft: PreTrainedModel, cap: int | None) -> Generate:
    """Stock assisted generation, on a copy of the draft, since it writes to the draft's config."""
    copied = shallow_copy(unwrap(draft))
    copied.generation_config = copy.deepcopy(copied.generation_config)
    if cap is not None:  # stock takes the cap from here alone
        copied.generation_config.num_assistant_tokens = cap
        copied.generation_config.num_assistant_tokens_schedule = "constant"
    return functools.partial(stock, assistant_model=copied)


def _prefixes(assembly: Assembly, draft: PreTrainedModel, method: PassMethod) -> Prefixes | None:
    if assembly.follows_chat and assembly.prompt is not None:
        build = functools.partial(PrefixCache.for_one_job, assembly.slots)
        weights = weakref.ref(draft), method, draft.device
        return Prefixes(_CHAT_STATES.get(assembly.prompt.cache, build, weights), None)
    cache, fingerprint = assembly.prefix_cache, functools.partial(fingerprint_of, draft, method)
    return cache.for_weights((method, assembly.weights), fingerprint) if cache else None
