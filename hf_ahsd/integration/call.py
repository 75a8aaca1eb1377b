"""The dispatcher: sends a call to the engine if that can run it, and to transformers if not."""

import dataclasses
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from transformers.utils import ModelOutput

from hf_ahsd.integration.fallback import plan_fallback
from hf_ahsd.integration.request import (
    Request,
    check_prompt,
    prepare,
    with_cache_renamed,
    with_stop_strings_built,
)
from hf_ahsd.integration.settings import OWN_ARGUMENTS, read_settings
from hf_ahsd.integration.support import call_obstacle, request_obstacle
from hf_ahsd.method.gatekeeper import record_decisions
from hf_ahsd.method.generator_proposer import copy_generator
from hf_ahsd.method.row import Row
from hf_ahsd.models.workload import Workload
from hf_ahsd.stats import DRAFT_TOO_COSTLY, AHSDStats

_SHARED_SCALE = (
    "The model is dynamically quantized, so all the tokens of a pass share one activation scale. "
    "AHSD's passes hold several tokens, and can leave plain decoding even at max_divergence=0. "
    'Use hf_ahsd.pack_weights(model, precision="int8"), which scales each token on its own.'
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
        ours = (*OWN_ARGUMENTS, "assistant_model")
        #: The arguments as plain `generate` takes them.
        self.arguments = with_cache_renamed({k: v for k, v in arguments.items() if k not in ours})
        self._stock = stock
        self._built: dict[str, Any] | None = None
        self._warned: set[str] = set()

    def dispatch(self, inputs: Mapping[str, Any]) -> Request | str:
        """The prepared request if the engine can run it, and else the reason why it cannot."""
        settings = self.settings
        if getattr(settings.generator, "requires_model_outputs", False):
            return f"{type(settings.generator).__name__} needs the target's hidden states"
        if cause := call_obstacle(self.model, settings.draft, self.arguments):
            return cause
        request = self.prepare(inputs)
        for length in set(request.mask.sum(1).tolist()):
            check_prompt(request.model, length)
        if cause := request_obstacle(request, settings.draft):
            return cause
        if any(each.storage == "dynamic int8" for each in Workload.of(request.model).matrices):
            self._warn_once("dynamic int8", _SHARED_SCALE)
        return request

    def prepare(self, inputs: Mapping[str, Any]) -> Request:
        if self._built is None:  # once, since it indexes the whole vocabulary
            self._built = with_stop_strings_built(self.model, self.arguments)
        request = prepare(self._stock, {**self._built, **inputs})
        request.processors = [each for each in request.processors if each is not self.settings.gate]
        return request

    def fall_back(self, inputs: Mapping[str, Any], cause: str) -> Any:
        arguments, settings = {**self.arguments, **inputs}, self.settings
        if inputs and settings.generator is not None:  # it may follow one text, and there are many
            settings = dataclasses.replace(settings, generator=copy_generator(settings.generator))
        run, method = plan_fallback(self._stock, self.model, settings, arguments)
        message = f"AHSD cannot run this call because {cause}. Using transformers' own {method}."
        self._warn_once(cause, message)
        output = run()
        if isinstance(output, ModelOutput):
            output.ahsd_stats = AHSDStats(fallback=cause)
        return output

    def report(self, rows: Sequence[Row]) -> list[AHSDStats]:
        """The statistics of rows that the engine has finished."""
        if self.settings.gate is not None:
            record_decisions(self.settings.gate, rows)
        stats = [row.stats(self.settings.config.trace) for row in rows]
        reason = stats[0].draft_unused or ""
        if reason.startswith(DRAFT_TOO_COSTLY.partition("{")[0]):
            advice = "Use a smaller draft, and check that target and draft are not swapped."
            self._warn_once("draft", f"AHSD did not use the draft, because {reason}. {advice}")
        return stats

    def _warn_once(self, topic: str, message: str) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            warnings.warn(message, stacklevel=2)
