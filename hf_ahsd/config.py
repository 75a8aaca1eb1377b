"""The settings, and their validation."""

import dataclasses
import math
import numbers
import random
import re
from dataclasses import dataclass
from typing import Any

#: The budget of a caller who asks for loss, and does not say how much.
IMPLIED_BUDGET = 0.02
DEFAULT_MAX_BLOCK = 64  # only a tree on wide hardware gets this far by its own costs
#: The cap on a block that no costs cut short, as with `adaptive_blocks=False`.
DEFAULT_MAX_CHAIN = 32
# The default `max_regret`, for each unit of `max_divergence`. At 0.02 that is 0.003 nats a token,
# about what int8 weights cost. Accuracy on maths falls clearly from 0.04 nats a token on.
_REGRET_PER_DIVERGENCE = 0.15
#: As `max_divergence`: the limits whose loss docs/quality.md measures. A bypass seldom saves a
#: pass, so they leave nearly all the loss to near-ties.
BALANCED = "balanced"
_BALANCED_BUDGET, _BALANCED_REGRET, _BALANCED_RISK = 0.15, 0.05, 0.015
#: What an evaluation tries unless it is told.
USUAL_BUDGETS = (0, IMPLIED_BUDGET, BALANCED)
#: As `assistant_model`: the target's own int8 copy drafts.
SELF_DRAFT = "self"
#: As `assistant_model`: the draft that is expected to be fastest, which may be downloaded.
AUTO_DRAFT = "auto"
#: What the prefix cache may take of a disk.
DEFAULT_PREFIX_DISK = "10GB"
#: As `--draft`: the head in the target's own checkpoint, and lookup alone.
MTP_DRAFT, NO_DRAFT = "mtp", "none"
#: To which a target can be quantized.
PRECISIONS = ("int8", "int4")
_DRAFT_PRECISIONS = ("auto", "int8", "native", "stock")

#: A share of tokens, or "balanced".
Divergence = float | str


@dataclass(frozen=True, kw_only=True)
class AHSDConfig:
    """The finer settings, passed to `generate` as `ahsd_config=`."""

    #: The share of new tokens that may differ from the target's choice, or "balanced". The argument
    #: of that name wins. With neither, decoding is exact unless another setting asks for loss.
    max_divergence: Divergence | None = None
    #: Nats a token that near-ties may not exceed, and above which the gate is shut. The argument of
    #: that name wins. With neither, it is 0.15 times a budget that is a number.
    max_regret: float | None = None
    #: How many tokens bypass may borrow ahead of the budget. 0 makes the budget a hard cap.
    allowance: float = 2
    #: Commit confident draft tokens before the target has read them.
    bypass: bool = True
    #: Keep draft tokens that are near-ties under the target.
    relax: bool = True
    #: Gate on this confidence instead of the feedback threshold. The budget still holds.
    fixed_threshold: float | None = None
    #: Size blocks by confidence and cost. If off, every block is a chain as long as the cap.
    adaptive_blocks: bool = True
    #: Verify rows with unlike block sizes in separate passes, where that is cheaper.
    block_buckets: bool = True
    #: Also verify the draft's next choices at doubtful positions.
    siblings: bool = True
    #: Use n-gram matches in the context: to help the draft, or in its place if there is none.
    lookup: bool = True
    #: Let lookup also guess from the scores that the target has given earlier.
    recycle: bool = True
    #: "int8" and "native" run the draft on a fast path, and "stock" on its own `forward`.
    draft_precision: str = "auto"
    #: The same as `compile=True`, with which a GPU replays the passes as CUDA graphs.
    cuda_graphs: bool = False
    #: Return a record of every token in `ahsd_stats`.
    trace: bool = False

    def __post_init__(self) -> None:
        if self.max_divergence is not None:
            check_divergence(self.max_divergence)
        if self.fixed_threshold is not None:
            check_number("fixed_threshold", self.fixed_threshold, most=1)
        check_number("allowance", self.allowance)
        if self.max_regret is not None:
            check_number("max_regret", self.max_regret)
        if (precision := self.draft_precision) not in _DRAFT_PRECISIONS:
            raise ValueError(
                f"draft_precision must be one of {_DRAFT_PRECISIONS}, not {precision!r}."
            )
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if field.type is bool and not isinstance(value, bool):
                raise ValueError(f"{field.name} must be True or False, not {value!r}.")

    @property
    def budget(self) -> float:
        """`max_divergence`, or else what the other settings imply."""
        if self.max_divergence == BALANCED:
            return _BALANCED_BUDGET
        if self.max_divergence is not None:
            return float(self.max_divergence)
        asks_for_loss = self.max_regret is not None or self.fixed_threshold is not None
        return IMPLIED_BUDGET if asks_for_loss else 0.0

    @property
    def regret_budget(self) -> float:
        """`max_regret`, or its default."""
        if self.max_regret is not None:
            return self.max_regret
        is_balanced = self.max_divergence == BALANCED
        return _BALANCED_REGRET if is_balanced else _REGRET_PER_DIVERGENCE * self.budget

    @property
    def bypass_risk(self) -> float:
        """The highest chance of a mistake at which feedback lets a token bypass."""
        risk = min(self.budget, self.regret_budget / _REGRET_PER_DIVERGENCE) / 3
        return min(risk, _BALANCED_RISK) if self.max_divergence == BALANCED else risk


def check_divergence(value: object) -> None:
    if isinstance(value, str) and value != BALANCED:
        raise ValueError(
            f'max_divergence must be a number from 0 to 1, or "{BALANCED}", not {value!r}.'
        )
    if not isinstance(value, str):
        check_number("max_divergence", value, most=1)


def looseness(value: Divergence) -> float:
    """A key that sorts budgets from the tightest to the loosest."""
    return AHSDConfig(max_divergence=value).regret_budget


def divergence_text(value: Divergence) -> str:
    return value if isinstance(value, str) else f"{value:g}"


def check_number(name: str, value: Any, most: float = math.inf) -> None:
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not (is_number and math.isfinite(value) and 0 <= value <= most):
        wanted = f"from 0 to {most}, such as 0.02" if math.isfinite(most) else "of 0 or more"
        raise ValueError(f"{name} must be a number {wanted}, not {value!r}.")


def check_count(name: str, value: object, least: int = 1) -> None:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise ValueError(f"{name} must be a whole number of {least} or more, not {value!r}.")


def spread_seed(seed: int | None) -> int:
    """Rows count up from it, and a CPU's generator keeps only 32 bits, so like seeds must part."""
    return random.Random(str(int(seed))).getrandbits(62) if seed else 0


def bytes_of(name: str, size: Any) -> int:
    """A size in bytes, from a number or from text such as "500MB" or "1.5 GiB"."""
    if found := re.fullmatch(r"(\d+\.?\d*) ?(?:([KMGT])(I?))?B?", str(size).strip().upper()):
        number, unit, is_binary = found.groups()
        return int(float(number) * (1024 if is_binary else 1000) ** " KMGT".index(unit or " "))
    raise ValueError(f"{name} must be a size such as '1GB' or '500MiB', not {size!r}.")
