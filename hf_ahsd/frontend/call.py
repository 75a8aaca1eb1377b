"""The dispatcher: sends a call to the engine if that can run it, and to transformers if not."""

import contextlib
import dataclasses
import functools
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, cast

import torch
from transformers import GenerationMixin, PreTrainedModel
from transformers.utils import ModelOutput

from hf_ahsd.config import spread_seed
from hf_ahsd.engine.accept.gate import is_gate, record_decisions
from hf_ahsd.engine.driver import Driver
from hf_ahsd.engine.request import Observer
from hf_ahsd.executor.abilities import Unsupported, hands_arguments_on, has_own_generate
from hf_ahsd.executor.compiled.graphs import graphs_of
from hf_ahsd.executor.forward.selection import (
    Mendable,
    picks_adapters,
    uses_our_products,
    why_not_core,
)
from hf_ahsd.executor.prompt import Prompt, intercept
from hf_ahsd.frontend.client import GenerateClient
from hf_ahsd.frontend.inputs import (
    check_not_empty,
    check_prompt,
    with_cache_renamed,
    with_stop_strings_built,
)
from hf_ahsd.frontend.planning.fallback import OwnRandomStream, plan_fallback
from hf_ahsd.frontend.planning.plan import ExecutionPlan, check_call, longest_text, plan_execution
from hf_ahsd.frontend.planning.settings import (
    ENSEMBLE_WEIGHT,
    OWN_ARGUMENTS,
    Settings,
    generation_setting,
    is_asked_for,
    read_settings,
)
from hf_ahsd.frontend.planning.toy_models import with_toy_defaults
from hf_ahsd.frontend.schema.grammar import schema_processor, schema_text
from hf_ahsd.frontend.spec import SpeculatorSpec, spec_for
from hf_ahsd.kernels.library import NO_CORE, core_name
from hf_ahsd.kernels.timings.machine import has_disturbed_timings
from hf_ahsd.stats import DRAFT_TOO_COSTLY, AHSDStats, combine
from hf_ahsd.support.aliases import Arguments, Keywords
from hf_ahsd.support.memo import Memo
from hf_ahsd.support.model_kinds import unwrap

_NOT_IN_SLOTS = "the call's inputs, its length or its draft need the model's own cache"
_COMPILED = "the call asked for compiled passes"
_FELL_BACK = "transformers decoded the call"

#: For each model: the reasons against the core of which the user has been told.
_SAID = Memo[set[str]]()


class _DictOutput(dict[str, Any]):
    """A dict that can carry `ahsd_stats`, as Whisper returns its segments."""


def _with_adapters(plan: ExecutionPlan, adapters: Sequence[str]) -> ExecutionPlan:
    if not adapters:
        return plan
    is_on_core = plan.target == "slots" and plan.slots_until is None and plan.compiler is None
    if not is_on_core or plan.prompt is None or len(adapters) != len(plan.prompt.input_ids):
        raise Unsupported("the core cannot pick these rows' adapters")
    return dataclasses.replace(plan, adapters=adapters)


class Call:
    """One call of `generate` or `generate_batch`, which may hold many sets of inputs."""

    def __init__(
        self,
        model: PreTrainedModel,
        stock: Callable[..., Any],
        arguments: Arguments,
        defaults: Arguments | None = None,
        *,
        is_bulk: bool = False,
        keeps_logprobs: bool = False,
        ends_with_memory: bool = False,
    ) -> None:
        """In a bulk run, a gate keeps no record, and each text gets its own candidate generator.

        If it `ends_with_memory`, an answer that fills `max_kv_memory` ends there and does not fail.
        """
        self.model, self._is_bulk, self._ends_with_memory = model, is_bulk, ends_with_memory
        settings = with_toy_defaults(model, read_settings(model, arguments, defaults))
        self.settings = dataclasses.replace(settings, keeps_logprobs=keeps_logprobs)
        ours = (*OWN_ARGUMENTS, "assistant_model", "assistant_tokenizer")
        #: The arguments as plain `generate` takes them.
        self.arguments = with_cache_renamed({k: v for k, v in arguments.items() if k not in ours})
        for name, value in settings.source.replaces.items():
            if generation_setting(model, arguments, name) == value:
                self.arguments[name] = None
        if generation_setting(model, arguments, ENSEMBLE_WEIGHT):
            if not is_asked_for(model, arguments, ENSEMBLE_WEIGHT):
                self.arguments[ENSEMBLE_WEIGHT] = None
        self._has_own_gate = self.settings.gate is not (defaults or {}).get("gate")
        self._stock = stock
        self._driver = self.settings.shared.driver if self.settings.shared else Driver()
        self._seed = arguments.get("seed")
        self._schema = (
            None if self.settings.json_schema is None else schema_text(self.settings.json_schema)
        )
        self._warned: set[str] = set()

    @property
    def runs_own_generate(self) -> bool:
        """Whether code of the model's own, such as Whisper's, stands around the decoding loop."""
        is_stock = getattr(self._stock, "func", None) is GenerationMixin.generate
        return not is_stock and has_own_generate(self.model)

    @functools.cached_property
    def built_arguments(self) -> Keywords:
        """The arguments with criteria in place of stop strings, which takes a while to build."""
        built = with_stop_strings_built(self.model, self.arguments)
        built.pop("streamer", None)
        return built

    def execute(
        self, inputs: Arguments, seeds: Sequence[int] = (), reason: str | None = None
    ) -> tuple[Any, AHSDStats]:
        """What `generate` returns, and the statistics, which a bare tensor cannot carry.

        With a `reason`, the call is known to be unsupported.
        """
        parts: list[AHSDStats] = []  # Whisper runs the loop once for each stretch of audio

        def loop(prompt: Prompt, adapters: Sequence[str] = ()) -> Any:
            output, stats = self.decode(_with_adapters(self.plan(prompt), adapters), seeds)
            parts.append(stats)
            return output

        try:
            output = None if reason else self._intercept_with_adapters(inputs, loop)
        except Unsupported as error:
            reason = str(error)
        if reason is not None:
            output, stats = self._fall_back(inputs, reason, seeds), AHSDStats(fallback=reason)
        elif parts:
            passes = sum(p.target_passes for p in parts), sum(p.draft_passes for p in parts)
            stats = combine([row for part in parts for row in part.rows], *passes)
        else:
            stats = AHSDStats(fallback="the model's own `generate` did not reach the decoding loop")
            self._warn_once(f"AHSD cannot run this call because {stats.fallback}.")
        if stats.fallback:
            stats.core_unused, stats.draft_choice = _FELL_BACK, self.settings.draft_choice
        output = _DictOutput(output) if type(output) is dict else output
        if isinstance(output, ModelOutput | _DictOutput):
            vars(output)["ahsd_stats"] = stats
        return output, stats

    def _intercept_with_adapters(self, inputs: Arguments, loop: Callable[..., Any]) -> Any:
        """`loop` is given the call's `adapter_names`, if the core can take them in PEFT's place."""
        if not (names := inputs.get("adapter_names") or self.arguments.get("adapter_names")):
            return self.intercept(inputs, loop)
        model = unwrap(self.model)
        # As PEFT does, it takes them only for a wrapped model in eval mode.
        if model is not self.model and not model.training and picks_adapters(model, names):
            with contextlib.suppress(Unsupported):
                unhooked = {**inputs, "adapter_names": None}
                return self.intercept(unhooked, functools.partial(loop, adapters=list(names)))
        with self._driver.turn():  # PEFT hooks the model before the loop, which others would see
            return self.intercept(inputs, loop)

    @torch.no_grad()
    def decode(self, plan: ExecutionPlan, seeds: Sequence[int] = ()) -> tuple[Any, AHSDStats]:
        assert plan.prompt is not None
        ids = plan.prompt.input_ids
        first = self.first_seed() if plan.generation_config.do_sample and not seeds else 0
        slots = self.shared_slots(plan)
        spec = spec_for(plan, slots or len(ids), has_many_rows=len(ids) > 1)
        client = GenerateClient(
            plan, spec, seeds or range(first, first + len(ids)), self._room(plan, spec)
        )
        if (streamer := self.arguments.get("streamer")) is not None:
            streamer.put(ids.cpu())
        [_] = self.run([client], shares_passes=slots is not None)
        passes, rows = client.request.passes, client.request.rows
        if slots is not None:  # where other calls have passes of their own
            passes = max(row.target_passes for row in rows), max(row.draft_passes for row in rows)
        return client.output(), combine(self.report(client), *passes)

    def shared_slots(self, plan: ExecutionPlan) -> int | None:
        """The slots of the running batch, if there is one that the call can join."""
        shared = self.settings.shared
        if shared is None or shared.slots is None or not self._driver.takes_requests:
            return None
        return shared.slots if plan.can_share_passes(shared.slots) else None

    def run(
        self,
        clients: Iterable[GenerateClient],
        shares_passes: bool,
        at_once: int = 1,
        keeps_errors: bool = False,
    ) -> Iterator[GenerateClient]:
        """Yield each client when its request is done. The streamer is served in this thread.

        If it `keeps_errors`, an exception that a row has caused stays there, and is not raised.
        """
        streamer = self.arguments.get("streamer")
        with contextlib.ExitStack() as held:
            driver = self._driver if shares_passes else held.enter_context(self._driver.turn())
            outputs = driver.stream((client.request for client in clients), at_once)
            for request, columns, is_last, error in held.enter_context(contextlib.closing(outputs)):
                client = cast(GenerateClient, request.observer)
                if streamer is not None:
                    for column in columns:
                        streamer.put(torch.tensor(column, device="cpu"))
                is_own = isinstance(error, Exception) and any(
                    error is r.error for r in request.rows
                )
                if error is not None and not (is_own and keeps_errors):
                    raise error
                if is_last and error is None and client.has_outgrown_slot:
                    client.continue_as_chain()
                    yield from self.run([client], False, keeps_errors=keeps_errors)
                elif is_last:
                    # Or the two would keep each other, and the caches, from being freed.
                    request.observer = Observer()
                    yield client

    def check_fits(self, client: GenerateClient) -> None:
        self._driver.engine.check_fits(client.request)

    def first_seed(self) -> int:
        """The rows count up from it."""
        return draw_seed() if self._seed is None else spread_seed(self._seed)

    def intercept(self, inputs: Arguments, loop: Callable[[Prompt], Any]) -> Any:
        """What `generate` returns with `loop` as its decoding loop. It may raise `Unsupported`."""
        if self.runs_own_generate and not hands_arguments_on(self.model):
            raise Unsupported("the model has its own `generate`, which hands no arguments on")
        check_call(self.model, self.settings, self.arguments)
        check_not_empty(arguments := self._with_schema({**self.built_arguments, **inputs}))

        def without_gate(prompt: Prompt) -> Any:
            prompt.processors = [p for p in prompt.processors if not is_gate(p)]
            try:
                return loop(prompt)
            except Unsupported as reason:
                if self.runs_own_generate:
                    raise
                return reason  # PEFT would not remove its hooks after an exception

        if isinstance(result := intercept(self._stock, arguments, without_gate), Unsupported):
            raise result
        return result

    def plan(self, prompt: Prompt) -> ExecutionPlan:
        """How the engine runs the prepared call. Raises `Unsupported` if it cannot."""
        for length in set(prompt.mask.sum(1).tolist()):
            check_prompt(prompt.model, length)
        return plan_execution(prompt, self._for_one_text())

    def report(self, client: GenerateClient) -> list[AHSDStats]:
        """The statistics of each row of a request that has ended."""
        rows = client.request.rows
        # A gate from `enable` serves every call, so its record would grow without end.
        if self._has_own_gate and self.settings.gate is not None and not self._is_bulk:
            record_decisions(self.settings.gate, rows)
        stats = [row.stats(self.settings.config.trace) for row in rows]
        for each in stats:
            each.draft_choice = client.plan.settings.draft_choice
            each.core_forward = client.request.runs_in_core
            if (compiler := client.plan.compiler) is not None:
                each.compiled = graphs_of(client.plan.model, compiler).failure is None
                each.core_unused = _COMPILED
            elif not each.core_forward:
                each.core_unused = self._why_not_core
            each.kernels = core_name() if each.core_forward or self._uses_our_products else NO_CORE
        reason = stats[0].draft_unused or ""
        if reason.startswith(DRAFT_TOO_COSTLY.partition("{")[0]) and not self.settings.draft_choice:
            advice = self._advice_on_costly_draft()
            self._warn_once(f"AHSD did not use the draft, because {reason}. {advice}")
        return stats

    @functools.cached_property
    def _uses_our_products(self) -> bool:
        return uses_our_products(unwrap(self.model))

    @functools.cached_property
    def _why_not_core(self) -> str:
        reason = why_not_core(model := unwrap(self.model)) or _NOT_IN_SLOTS
        if isinstance(reason, Mendable) and reason not in (said := _SAID.get(model, set)):
            said.add(reason)
            warnings.warn(f"AHSD runs without its fast CPU core, because {reason}.", stacklevel=2)
        return str(reason)

    def _fall_back(self, inputs: Arguments, reason: str, seeds: Sequence[int]) -> Any:
        arguments = self._with_schema({**self.arguments, **inputs})
        if self._is_bulk and (processors := arguments.get("logits_processor")):
            arguments["logits_processor"] = [each for each in processors if not is_gate(each)]
        run, method = plan_fallback(self._stock, self.model, self._for_one_text(), arguments)
        message = f"AHSD cannot run this call because {reason}. Using transformers' own {method}."
        self._warn_once(message, topic=reason)
        draws = (seeds or self._seed is not None) and generation_setting(
            self.model, arguments, "do_sample"
        )
        stream = OwnRandomStream(seeds[0] if seeds else self.first_seed()) if draws else None
        with self._driver.turn(), stream or contextlib.nullcontext():
            return run()

    def _for_one_text(self) -> Settings:
        source = self.settings.source
        return dataclasses.replace(
            self.settings, source=source.fresh() if self._is_bulk else source
        )

    def _room(self, plan: ExecutionPlan, spec: SpeculatorSpec) -> int | None:
        """The most new tokens that the memory allows, if the answer is to end there."""
        limit = self.settings.max_kv_memory
        if not self._ends_with_memory or plan.prompt is None or limit is None or not spec.footprint:
            return None
        most = longest_text(plan.prompt) - plan.prompt.mask.shape[1]
        return spec.footprint.new_tokens_within(limit, plan.prompt.mask.sum(1).tolist(), most)

    def _with_schema(self, arguments: Keywords) -> Keywords:
        if self._schema is None:
            return arguments
        tokenizer = self.settings.tokenizer
        end = generation_setting(self.model, arguments, "eos_token_id")
        end = getattr(tokenizer, "eos_token_id", None) if end is None else end
        grammar = schema_processor(self._schema, unwrap(self.model), tokenizer, end)
        processors = [*(arguments.get("logits_processor") or ()), grammar]
        return arguments | {"logits_processor": processors, "eos_token_id": end}

    def _advice_on_costly_draft(self) -> str:
        if self.settings.profile is not None:
            return "Those are the profile's costs. Calibrate again if it is for other models."
        if has_disturbed_timings():
            return "The machine was busy when it was timed, and is timed again once it is quiet."
        return self.settings.source.advice_if_costly

    def _warn_once(self, message: str, topic: str = "") -> None:
        if (topic or message) not in self._warned:
            self._warned.add(topic or message)
            warnings.warn(message, stacklevel=2)


def draw_seed() -> int:
    """One draw from torch's global stream, from which each row's own stream is derived."""
    return int(torch.randint(2**62, (), device="cpu"))
