"""Does before the first request what its client would otherwise wait for."""

from hf_ahsd.engine.engine import DoesNotFit
from hf_ahsd.executor.compiled.shapes import padded_rows, padded_span
from hf_ahsd.executor.model.info import model_info
from hf_ahsd.frontend.routes.enable import Enabled
from hf_ahsd.io.loading.pair import ONE_ANSWER, Pair

_TOKENS = 8
_LONGEST_COMPILED = 4096  # tokens; each longer span is compiled when a text first reaches it


def warm_up(pair: Pair, handle: Enabled) -> None:
    """Runs the trials and the timings, makes the draft's copy, and compiles the passes."""
    pair.model.generate(**pair.inputs([[0, 0]]), **ONE_ANSWER, max_new_tokens=_TOKENS)
    stats, shared = handle.last_stats, handle.shared
    if stats is not None and stats.compiled and shared.slots is not None:
        shared.compiles_ahead = True
        for rows in sorted(
            {padded_rows(each, shared.slots) for each in range(1, shared.slots + 1)}
        ):
            _compile_spans(pair, handle, rows)
        shared.compiles_ahead, handle.last_stats = False, stats
        shared.forget_texts()


def _compile_spans(pair: Pair, handle: Enabled, rows: int) -> None:
    longest = min(_LONGEST_COMPILED, model_info(pair.model).context - 2 * _TOKENS)
    length = 2
    while length < longest:
        try:
            pair.model.generate(
                **pair.inputs([[0] * length] * rows),
                **ONE_ANSWER,
                max_new_tokens=_TOKENS,
                eos_token_id=None,
                # So that the draft runs, whatever it is expected to gain.
                ahsd_config={"adaptive_blocks": False, "lookup": False},
                num_assistant_tokens=2,
            )
        except DoesNotFit:
            return
        length = padded_span(length) + 1
