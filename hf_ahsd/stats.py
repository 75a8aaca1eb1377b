"""What a call reports about itself."""

import dataclasses
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal, NamedTuple

from hf_ahsd.support.aliases import Json
from hf_ahsd.support.display import COLOURS, Html, as_image, coloured_text, legend, table
from hf_ahsd.support.trace_plots import bucket_plot, threshold_plot

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

Origin = Literal["bypassed", "accepted", "relaxed", "corrected", "decoded"]

#: The one reason for an unused draft that the user has to mend, and so is warned of.
DRAFT_TOO_COSTLY = "the draft is too costly to pay: its pass takes {:.2f} times the target's"


@dataclass(slots=True)
class TokenTrace:
    """How one new token came about."""

    token: int
    origin: Origin
    #: The draft's top probability here, under sampling with the noise. None if it had no say.
    confidence: float | None
    #: What the gate asked for. At 1 it is closed.
    threshold: float
    #: What the token took from the budget: 0 or 1.
    divergence: float = 0.0
    #: The target's best score minus this token's, under sampling with the noise.
    regret: float = 0.0
    audited: bool = True
    #: Whether the draft's first choice here was the target's. The threshold learns from this.
    draft_was_right: bool | None = None

    @property
    def verdict(self) -> str:
        if not self.audited:
            return "unaudited"
        return "diverged" if self.divergence else "agreed"


class BlockTrace(NamedTuple):
    """A row's place in one round of a batch, after the round that read its prompt."""

    round: int
    #: Which of the round's target passes it was in.
    bucket: int
    #: The tokens that it gave the target to read.
    size: int
    #: The largest size in its bucket, and in the whole round.
    width: int
    widest: int


@dataclass
class AHSDStats:
    """Totals over a call or over one of its rows. The five origins add up to `new_tokens`."""

    new_tokens: int = 0
    target_passes: int = 0
    draft_passes: int = 0
    #: Committed on the draft's confidence, and audited afterwards.
    bypassed: int = 0
    #: Proposed, and kept by the exact rule.
    accepted: int = 0
    #: Proposed, and kept as a near-tie.
    relaxed: int = 0
    #: The target's token, in place of a proposal.
    corrected: int = 0
    #: The target's token, where nothing was proposed.
    decoded: int = 0
    #: The budget spent, in tokens.
    diverged: float = 0.0
    #: Summed over the new tokens, in nats.
    regret: float = 0.0
    #: Why transformers decoded the call instead. The counts are then 0.
    fallback: str | None = None
    #: With `AHSDConfig(trace=True)`: every new token, row after row.
    trace: list[TokenTrace] | None = field(default=None, repr=False)
    #: The same statistics for each row of a `generate` call.
    rows: "list[AHSDStats]" = field(default_factory=list, repr=False)
    #: The prompt tokens that the target read: no padding, and none that were in a passed cache.
    prompt_tokens: int = 0
    #: Why a draft that was given never ran.
    draft_unused: str | None = None
    #: Each model's first pass for a row, which reads its prompt. Rows share a pass's time equally.
    prefill_seconds: float = field(default=0.0, compare=False)
    draft_seconds: float = field(default=0.0, compare=False)
    verify_seconds: float = field(default=0.0, compare=False)
    #: The instruction set on which the compiled core ran the target's products, or else "torch".
    kernels: str | None = None
    #: Whether the core ran the target's whole passes, so that no draft or batch moved its logits.
    core_forward: bool = False
    #: If it did not, why.
    core_unused: str | None = None
    #: What `auto` or a profile chose as the draft, and why.
    draft_choice: str | None = None
    #: How many tokens of the call's `prediction` are in the answer.
    predicted: int = 0
    #: Whether the target's passes were compiled by `torch.compile`.
    compiled: bool = False
    #: The tokens by which blocks fell short of their bucket's width.
    padding: int = 0
    #: How much more that would have been with one bucket in each round.
    padding_saved: int = 0
    #: With `AHSDConfig(trace=True)`, in a row's statistics: its rounds beside other rows.
    blocks: list[BlockTrace] | None = field(default=None, repr=False, compare=False)
    #: For `generate_batch`, in a row's statistics.
    logprobs: list[float] | None = field(default=None, repr=False)

    @property
    def acceptance_rate(self) -> float:
        """The share of positions where the target kept a guess, among those where it judged one."""
        kept = self.bypassed + self.accepted + self.relaxed
        return kept / max(kept + self.corrected, 1)

    @property
    def divergence(self) -> float:
        """The share of new tokens that `max_divergence` limits."""
        return self.diverged / max(self.new_tokens, 1)

    @property
    def tokens_per_target_pass(self) -> float:
        return self.new_tokens / max(self.target_passes, 1)

    def to_dict(self, *, seconds: bool = False) -> Json:
        """The totals, ready for JSON. Without the `seconds`, the same call gives the same dict."""
        fields = [f for f in dataclasses.fields(self) if f.repr and (f.compare or seconds)]
        return {f.name: getattr(self, f.name) for f in fields}

    def to_html(self, tokenizer: "PreTrainedTokenizerBase") -> Html:
        """Each row's text coloured by origin, and its threshold over time. Notebooks render it."""
        self._require_trace()
        rows = (
            coloured_text(row.trace, tokenizer) + as_image(threshold_plot(row.trace))
            for row in self.rows or [self]
            if row.trace
        )
        return Html(legend() + "".join(rows))

    def buckets_to_html(self) -> Html:
        """Each row's blocks, round by round, coloured by the bucket that they were in."""
        self._require_trace()
        if not any(blocks := [row.blocks or [] for row in self.rows]):
            raise ValueError("There are no buckets to show: they need a batch of several rows.")
        return Html(as_image(bucket_plot(blocks)))

    def _require_trace(self) -> None:
        if self.trace is None:
            cause = f"transformers decoded the call, because {self.fallback}"
            advice = "pass ahsd_config=hf_ahsd.AHSDConfig(trace=True)"
            raise ValueError(f"There is no trace: {cause if self.fallback else advice}.")

    def _repr_html_(self) -> str:
        if self.fallback:
            return table([("decoded by transformers, because", self.fallback)])
        per_pass = f"{self.tokens_per_target_pass:.2f} tokens each"
        padding = f"{self.padding} tokens, and buckets saved {self.padding_saved}"
        return table(
            [
                ("prompt tokens", str(self.prompt_tokens)),
                ("new tokens", str(self.new_tokens)),
                *((origin, str(getattr(self, origin))) for origin in COLOURS),
                ("target passes", f"{self.target_passes} ({per_pass})"),
                ("target ran on", describe_kernels(self)),
                *([("core forward unused, because", self.core_unused)] if self.core_unused else []),
                *([("choice of draft", self.draft_choice)] if self.draft_choice else []),
                ("draft passes", str(self.draft_passes)),
                *([("draft unused, because", self.draft_unused)] if self.draft_unused else []),
                *([("padding", padding)] if self.padding or self.padding_saved else []),
                ("acceptance rate", f"{self.acceptance_rate:.0%}"),
                ("prefill", f"{self.prefill_seconds:.2f} s"),
                ("drafting", f"{self.draft_seconds:.2f} s"),
                ("verifying", f"{self.verify_seconds:.2f} s"),
                ("diverged", f"{self.diverged:.3g} ({self.divergence:.1%})"),
                ("regret", f"{self.regret:.2f} nats"),
            ]
        )


def describe_kernels(stats: AHSDStats) -> str:
    if stats.compiled:
        return "passes from torch.compile"
    if stats.kernels in (None, "torch"):
        return "torch's kernels"
    part = "forward" if stats.core_forward else "products"
    return f"the compiled core's {part} ({stats.kernels})"


def note_on_core(stats: AHSDStats | None) -> str:
    """A line for a command to print, or nothing."""
    reason = stats and not stats.compiled and stats.core_unused
    return f"The core forward is not used, because {reason}.\n" if reason else ""


def combine(rows: list[AHSDStats], target_passes: int, draft_passes: int) -> AHSDStats:
    """A call's statistics from those of its rows. Passes are given, since rows share them."""
    counts = [f.name for f in dataclasses.fields(AHSDStats) if f.type in (int, float)]
    totals: Json = {name: sum(getattr(row, name) for row in rows) for name in counts}
    stats = AHSDStats(rows=rows, **totals)
    stats.target_passes, stats.draft_passes = target_passes, draft_passes
    stats.draft_unused = None if draft_passes else rows[0].draft_unused
    stats.kernels, stats.core_forward = rows[0].kernels, rows[0].core_forward
    stats.core_unused, stats.draft_choice = rows[0].core_unused, rows[0].draft_choice
    stats.compiled = rows[0].compiled
    if rows[0].trace is not None:
        stats.trace = [token for row in rows for token in row.trace or ()]
    return stats
