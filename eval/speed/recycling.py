"""Counts the tokens that a pass gains with no draft, if 64 tokens cost as much as one.

It also times what a round takes beside its pass. `--data` has a chat prompt on each line.
"""

import statistics
import time
from collections.abc import Callable
from typing import Any
from unittest import mock

from transformers import AutoModelForCausalLM, AutoTokenizer

import hf_ahsd
from eval.common import Tally, parser
from hf_ahsd.engine.speculator import Speculator
from hf_ahsd.executor.profile import Profile
from hf_ahsd.kernels.library import Core
from hf_ahsd.kernels.timings.curves import Costs, PassCost

_WIDE = PassCost((1, 64, 128), (20.0, 20.0, 40.0))
_NEW_TOKENS = 128


class RoundClock:
    """The milliseconds of each round, less those in the core: its pass, and ranking the logits."""

    def __init__(self) -> None:
        self.beside: list[float] = []
        self.ranking: list[float] = []
        self._in_core = 0.0

    def around_round(self, run: Callable[..., Any]) -> Callable[..., Any]:
        def timed(*arguments: Any) -> Any:
            start, self._in_core = time.perf_counter(), 0.0
            yield from run(*arguments)
            self.beside.append(1e3 * (time.perf_counter() - start - self._in_core))

        return timed

    def around_core(self, call: Callable[..., Any]) -> Callable[..., Any]:
        def timed(core: Core, name: str, *arguments: Any, **options: Any) -> None:
            start = time.perf_counter()
            call(core, name, *arguments, **options)
            self._in_core += time.perf_counter() - start
            if name == "best_few":
                self.ranking.append(1e3 * (time.perf_counter() - start))

        return timed


def main() -> None:
    arguments = parser(__doc__, data="a text file of prompts")
    arguments.set_defaults(model="HuggingFaceTB/SmolLM2-360M-Instruct", draft=None)
    options = arguments.parse_args()
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=options.dtype)
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    hf_ahsd.pack_weights(model, precision="int8")
    chats = [[{"role": "user", "content": line}] for line in options.data.read_text().splitlines()]
    profile, tally = Profile(Costs(_WIDE, _WIDE), 0, 0.75), Tally(options)
    for name, recycles in (("lookup and recycled scores", True), ("lookup alone", False)):
        if name in tally.results:
            continue
        clock, tokens, passes = RoundClock(), 0, 0
        with (
            mock.patch.object(Speculator, "_round", clock.around_round(Speculator._round)),
            mock.patch.object(Core, "call", clock.around_core(Core.call)),
        ):
            for chat in chats:  # each call starts from an empty table
                inputs = tokenizer.apply_chat_template(
                    chat, add_generation_prompt=True, return_tensors="pt"
                )
                stats = hf_ahsd.generate(
                    model,
                    **inputs,
                    max_new_tokens=_NEW_TOKENS,
                    profile=profile,
                    ahsd_config={"recycle": recycles},
                    return_dict_in_generate=True,
                ).ahsd_stats
                tokens, passes = tokens + stats.new_tokens, passes + stats.target_passes
        tally.results[name] = {
            "tokens": tokens,
            "tokens a pass": round(tokens / passes, 3),
            "median ms outside the core": round(statistics.median(clock.beside), 2),
            "median ms to rank the logits": round(statistics.median(clock.ranking or [0]), 2),
        }
        tally.save()
    tally.report()


if __name__ == "__main__":
    main()
