"""The dispatcher: sends a call to the engine if that can run it, and to transformers if not."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from transformers import GenerationMixin

from hf_ahsd.engine import Engine
from hf_ahsd.integration.abilities import hands_arguments_on, has_own_generate
from hf_ahsd.integration.fallback import plan_fallback
from hf_ahsd.integration.request import (
    check_not_empty,
    check_prompt,
    with_cache_renamed,
    with_stop_strings_built,
)
from hf_ahsd.integration.settings import OWN_ARGUMENTS, is_gate, read_settings
from hf_ahsd.integration.support import Route, call_obstacle, choose_route
from hf_ahsd.method.gatekeeper import record_decisions
from hf_ahsd.method.row import Row
from hf_ahsd.models.attention import is_compiled
from hf_ahsd.models.machine import has_disturbed_timings
from hf_ahsd.models.prompt import Prompt, intercept
from hf_ahsd.models.workload import Workload
from hf_ahsd.stats import DRAFT_TOO_COSTLY, AHSDStats

_SHARED_SCALE = (
    "The model is dynamically quantized, so all the tokens of a pass share one activation scale. "
    "AHSD's passes hold several tokens, and can leave plain decoding even at max_divergence=0. "
    'Use hf_ahsd.pack_weights(model, precision="int8"), which scales each token on its own.'
)
_NOT_COMPILED = (
    "AHSD runs the model without its compiled code, which would be compiled again for each shape "
    "of pass. To keep that code in transformers' own loop, pass cache_implementation='static'."
)


class Call:
    """One call of `generate` or `generate_batch`, which may hold many sets of inputs."""

    def __init__(
        self,
        model: Any,
        stock: Callable[..., Any],
        arguments: Mapping[str, Any],
        defaults: Mapping[str, Any] | None = None,
    ) -> None:
        self.model = model
        self.settings = read_settings(model, arguments, defaults)
        ours = (*OWN_ARGUMENTS, "assistant_model", "assistant_tokenizer")
        #: The arguments as plain `generate` takes them.
        self.arguments = with_cache_renamed({k: v for k, v in arguments.items() if k not in ours})
        self._stock = stock
        self._built: dict[str, Any] | None = None
        self._warned: set[str] = set()

    @property
    def runs_own_generate(self) -> bool:
        """Whether code of the model's own, such as Whisper's, stands around the decoding loop."""
        is_stock = getattr(self._stock, "func", None) is GenerationMixin.generate
        return not is_stock and has_own_generate(self.model)

    def obstacle(self) -> str | None:
        """Why the engine cannot run the call, whatever its inputs."""
        if self.runs_own_generate and not hands_arguments_on(self.model):
            return "the model has its own `generate`, which hands no arguments on"
        return call_obstacle(self.model, self.settings, self.arguments)

    def intercept(self, inputs: Mapping[str, Any], loop: Callable[[Prompt], Any]) -> Any:
        """What `generate` returns with `loop` as its decoding loop."""
        if self._built is None:  # once, since it indexes the whole vocabulary
            self._built = with_stop_strings_built(self.model, self.arguments)
            self._built.pop("streamer", None)
        check_not_empty(arguments := {**self._built, **inputs})

        def without_gate(prompt: Prompt) -> Any:
            prompt.processors = [p for p in prompt.processors if not is_gate(p)]
            return loop(prompt)

        return intercept(self._stock, arguments, without_gate)

    def route(self, prompt: Prompt, inputs: Mapping[str, Any]) -> Route | str:
        """How the engine runs the prepared call, or else the reason why it cannot."""
        for length in set(prompt.mask.sum(1).tolist()):
            check_prompt(prompt.model, length)
        route = choose_route(prompt, self.settings, {**self.arguments, **inputs})
        storages = (each.storage for each in Workload.of(prompt.model).matrices)
        if isinstance(route, Route) and "dynamic int8" in storages:
            self._warn_once("dynamic int8", _SHARED_SCALE)
        if isinstance(route, Route) and route.target != "chain" and is_compiled(prompt.model):
            self._warn_once("compiled", _NOT_COMPILED)
        return route

    def fall_back(self, inputs: Mapping[str, Any], cause: str) -> Any:
        arguments, settings = {**self.arguments, **inputs}, self.settings
        run, method = plan_fallback(self._stock, self.model, settings, arguments)
        message = f"AHSD cannot run this call because {cause}. Using transformers' own {method}."
        self._warn_once(cause, message)
        return run()

    def report(self, engine: Engine, rows: Sequence[Row]) -> list[AHSDStats]:
        """The statistics of rows that the engine has finished."""
        if self.settings.gate is not None:
            record_decisions(self.settings.gate, rows)
        stats = [row.stats(self.settings.config.trace) for row in rows]
        for each in stats:
            each.kernels, each.core_forward = engine.kernels, engine.core_forward
        reason = stats[0].draft_unused or ""
        if reason.startswith(DRAFT_TOO_COSTLY.partition("{")[0]):
            advice = self._advice_on_costly_draft()
            self._warn_once("draft", f"AHSD did not use the draft, because {reason}. {advice}")
        return stats

    def warn_unreached(self, cause: str) -> None:
        self._warn_once(cause, f"AHSD cannot run this call because {cause}.")

    def _advice_on_costly_draft(self) -> str:
        if self.settings.profile is not None:
            return "Those are the profile's costs. Calibrate again if it is for other models."
        if has_disturbed_timings():
            return "The machine was busy when it was timed, and is timed again once it is quiet."
        if self.settings.self_draft:
            return "Int8 gains too little on this CPU, so pass a small draft model, or none."
        return "Use a smaller draft, and check that target and draft are not swapped."

    def _warn_once(self, topic: str, message: str) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            warnings.warn(message, stacklevel=2)
