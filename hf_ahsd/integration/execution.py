"""Runs one set of inputs through `generate`, with the engine as its loop wherever that can be."""

from collections.abc import Mapping, Sequence
from typing import Any

from transformers.utils import ModelOutput

from hf_ahsd.integration.call import Call
from hf_ahsd.integration.decoding import decode
from hf_ahsd.models.prompt import Prompt
from hf_ahsd.stats import AHSDStats, combine


class _Unsupported(Exception):
    """Leaves `generate`, so that transformers can decode the call from its start."""


class _DictOutput(dict[str, Any]):
    """A dict that can carry `ahsd_stats`, as Whisper returns its segments."""


def execute(
    call: Call,
    inputs: Mapping[str, Any],
    seeds: Sequence[int] | None = None,
    known_obstacle: str | None = None,
) -> tuple[Any, AHSDStats]:
    """What `generate` returns, and the statistics, which a bare tensor cannot carry."""
    parts: list[AHSDStats] = []  # Whisper runs the loop once for each stretch of audio

    def loop(prompt: Prompt) -> Any:
        if isinstance(route := call.route(prompt, inputs), str):
            raise _Unsupported(route)
        output, stats = decode(call, prompt, route, seeds)
        parts.append(stats)
        return output

    if (cause := known_obstacle or call.obstacle()) is None:
        try:
            output = call.intercept(inputs, loop)
        except _Unsupported as obstacle:
            cause = str(obstacle)
    if cause is not None:
        output, stats = call.fall_back(inputs, cause), AHSDStats(fallback=cause)
    elif not parts:
        call.warn_unreached(cause := "the model's own `generate` did not reach the decoding loop")
        stats = AHSDStats(fallback=cause)
    else:
        passes = sum(part.target_passes for part in parts), sum(part.draft_passes for part in parts)
        stats = combine([row for part in parts for row in part.rows], *passes)

    output = _DictOutput(output) if type(output) is dict else output
    if isinstance(output, ModelOutput | _DictOutput):
        vars(output)["ahsd_stats"] = stats
    return output, stats
