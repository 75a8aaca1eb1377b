"""What a pass costs. Estimated or read from a profile, never timed during a call."""

import bisect
import dataclasses
import itertools
import math
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from statistics import fmean

_LEAST_RISE = 1.005  # so that no token is ever free
_LOOKAHEADS = (1, 12, 24)  # far enough to span a kernel's jumps, which come up to 16 tokens apart


@dataclass(frozen=True)
class PassCost:
    """Milliseconds by the number of tokens in a pass, as a piecewise linear curve."""

    tokens: tuple[int, ...]
    milliseconds: tuple[float, ...]
    #: What attention adds to a pass for each token in the cache, which it has to stream.
    per_cached_token: float = 0.0
    #: What its arithmetic takes for each query and key that meet.
    per_query_and_key: float = 0.0

    def __call__(self, tokens: float) -> float:
        right = min(max(bisect.bisect_left(self.tokens, tokens), 1), len(self.tokens) - 1)
        x0, x1 = self.tokens[right - 1 : right + 1]
        y0, y1 = self.milliseconds[right - 1 : right + 1]
        return y0 + (y1 - y0) * (tokens - x0) / (x1 - x0)

    def marginal(self, tokens: int) -> float:
        """What a token adds to a pass of this size. Several may share a jump in the curve."""
        here = self(tokens)
        return min((self(tokens + more) - here) / more for more in _LOOKAHEADS)

    def prefill_attention(self, start: int, end: int) -> float:
        """What attention adds to the reading of a text's tokens from `start` to `end`."""
        return self.per_query_and_key * (end**2 - start**2) / 2

    def total(self, passes_by_width: Mapping[int, int]) -> float:
        return sum(passes * self(width) for width, passes in passes_by_width.items())

    def rising(self) -> "PassCost":
        """The planner needs a curve that never falls. Noise and a kernel's odd widths make dips.

        Points out of order share their mean, as in isotonic regression, so that one slow width
        does not raise all those after it.
        """
        pools: list[list[float]] = []
        for time in self.milliseconds:
            pools.append([time])
            while len(pools) > 1 and fmean(pools[-2]) > fmean(pools[-1]):
                pools[-2:] = [pools[-2] + pools[-1]]
        means = (fmean(pool) for pool in pools for _ in pool)
        times = itertools.accumulate(means, lambda a, b: max(b, _LEAST_RISE * a))
        return dataclasses.replace(self, milliseconds=tuple(times))

    def over(self, cached_tokens: int, longest: int = 0) -> "PassCost":
        """With attention to a cache of this size, of which each token sees `longest` tokens.

        A narrow pass waits for the cache to arrive, and a wide one for the arithmetic.
        """
        streaming, per_token = (
            self.per_cached_token * cached_tokens,
            self.per_query_and_key * longest,
        )
        points = zip(self.tokens, self.milliseconds, strict=True)
        times = (time + math.hypot(streaming, per_token * tokens) for tokens, time in points)
        return PassCost(self.tokens, tuple(times))

    def in_round(self, rows: int, longest: int) -> "PassCost":
        """The cost for these rows, whose texts have up to `longest` tokens."""
        return self.over(rows * longest, longest)


@dataclass(frozen=True)
class Costs:
    target: PassCost
    draft: PassCost

    def in_round(self, rows: int, longest: int, longest_for_draft: int) -> "Costs":
        target = self.target.in_round(rows, longest)
        draft = self.draft.in_round(rows, longest_for_draft)
        return dataclasses.replace(self, target=target, draft=draft)

    @property
    def reach(self) -> int:
        """How many tokens deep the draft can guess in a round."""
        return sys.maxsize

    @property
    def further_step(self) -> PassCost:
        """A draft step after a round's first, by its nodes."""
        return self.draft

    @property
    def reading(self) -> PassCost:
        """A first step, by the tokens of text that it has to read."""
        return self.draft

    def drafting(self, rows: int, steps: int) -> float:
        return self.draft(rows) + (steps - 1) * self.further_step(rows) if steps else 0.0


@dataclass(frozen=True)
class BlockCosts(Costs):
    """The costs with a block head, whose `draft` curve goes by rows, each with a whole block."""

    slots: int
    step: PassCost
    #: What reading tokens of text takes by itself.
    context: PassCost

    @property
    def reach(self) -> int:
        return self.slots

    @property
    def further_step(self) -> PassCost:
        return self.step

    @property
    def reading(self) -> PassCost:
        block = self.draft(1) - self.context(1)
        times = tuple(block + time for time in self.context.milliseconds)
        return PassCost(self.context.tokens, times)
