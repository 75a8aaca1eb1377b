"""Writes ahead with the draft model: bypass first, then a tree of pending tokens."""

import statistics
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from hf_ahsd.config import AHSDConfig
from hf_ahsd.method.buckets import Bid, plan_buckets
from hf_ahsd.method.calibration import Calibration
from hf_ahsd.method.pacing import Delivery, Pace, Probes
from hf_ahsd.method.proposal import Proposal, cached_tokens
from hf_ahsd.method.readings import take_readings
from hf_ahsd.method.row import Row
from hf_ahsd.models.cache import Path
from hf_ahsd.models.costs import Costs
from hf_ahsd.models.runner import Feed, Runner
from hf_ahsd.stats import TokenTrace

_CHOICES = 4  # candidates per position
_BRANCHES = 3  # tips that one step may extend in each row
_WIDEST_STEP = 12
_STEP_COST_LIMIT = 1.6  # a wide step may cost this many times a narrow one
_GUESS_WORTH_READING = 0.1

#: The rows of a draft pass, each with the paths to read.
Step = list[tuple[Proposal, list[Path]]]


class _Round(NamedTuple):
    proposals: Sequence[Proposal]
    pace: Pace
    draft_steps: int

    def promised(self) -> float:
        """The tokens that the round's passes should have brought, at its pace."""
        costs, width = self.pace.costs, sum(1 + len(p.paths) for p in self.proposals)
        drafting = self.draft_steps * costs.draft(self.pace.rows)
        return self.pace.rate * (costs.target(width) + drafting)

    def delivered(self) -> int:
        return sum(len(p.row.tokens) - len(p.text) for p in self.proposals)


class ModelDrafter:
    """Each step reads the most promising tips of every row, until a step no longer pays."""

    def __init__(
        self,
        runner: Runner,
        costs: Costs,
        config: AHSDConfig,
        *,
        context: int,
        prior: Calibration,
        device: torch.device,
    ) -> None:
        self._runner = runner
        self._costs = costs
        self._config = config
        self._context = context
        self._prior = prior
        self._device = device
        self._probes = Probes()
        self._delivery = Delivery()
        self._last_round: _Round | None = None
        self._choices = _CHOICES if config.siblings and config.adaptive_blocks else 1

    @property
    def passes(self) -> int:
        return self._runner.passes

    def propose(self, proposals: Sequence[Proposal], on_bypass: Callable[[], None]) -> Pace:
        """Fill the proposals, and return the pace by which to weigh their tokens."""
        if (last := self._last_round) is not None:
            self._delivery.record(last.promised(), last.delivered())
            self._last_round = None
        acceptance = statistics.fmean(p.row.controller.calibration.acceptance for p in proposals)
        pace = Pace.best(self._costs.over(cached_tokens(proposals)), len(proposals), acceptance)
        self._runner.cache.settle([(proposal.row, proposal.text) for proposal in proposals])
        for proposal in proposals:
            proposal.max_depth = min(proposal.max_depth, self._context - len(proposal.text) + 1)
        able = [proposal for proposal in proposals if proposal.max_depth > 0]
        if not able or not self._should_draft(able, pace, acceptance):
            return pace

        tempered = self._delivery.temper(pace)
        self._last_round = _Round(proposals, pace, self._draft(able, tempered, on_bypass))
        return tempered

    def release(self, row: Row) -> None:
        self._runner.cache.release(row)

    def _draft(self, able: Sequence[Proposal], pace: Pace, on_bypass: Callable[[], None]) -> int:
        """Grow the proposals, and return the number of steps."""
        floor = pace.price() if self._config.adaptive_blocks else 0.0
        width = self._step_width(len(able))
        tips: dict[Row, list[Path]] = {proposal.row: [] for proposal in able}
        step: Step = [(proposal, [()]) for proposal in able]
        steps = 0
        while step:
            for bucket in self._buckets(step):
                self._read(bucket, width)
            for proposal, paths in step:
                for path in paths:
                    tips[proposal.row] += self._grow(proposal, path, floor, on_bypass)
            step, steps = self._next_step(able, tips, pace, width), steps + 1
        return steps

    def _should_draft(self, able: Sequence[Proposal], pace: Pace, acceptance: float) -> bool:
        unread = sum(len(p.text) - 1 - self._runner.cache.length(p.row) for p in able)
        remaining = sum(proposal.row.remaining for proposal in able)
        if not self._config.adaptive_blocks or pace.repays(unread, remaining):
            return True

        def would_repay(supposed: float) -> bool:
            return Pace.best(pace.costs, pace.rows, supposed).repays(unread, remaining)

        # A draft that only breaks even on average still pays on easy text, with half the errors.
        if not would_repay((1 + self._prior.acceptance) / 2):
            return False
        # Doubtful blocks are dropped unverified, so a middling draft is worth a step each round.
        return would_repay(1 - (1 - acceptance) ** 2) or self._probes.due(acceptance)

    def _step_width(self, rows: int) -> int:
        limit = _STEP_COST_LIMIT * self._costs.draft(rows)
        return max(w for w in range(1, _WIDEST_STEP + 1) if self._costs.draft(rows * w) <= limit)

    def _buckets(self, step: Step) -> list[Step]:
        """A row with a prompt to read must not pad the others to its length."""
        bids = [Bid(len(p.text) - self._runner.cache.length(p.row) + 1) for p, _ in step]
        buckets = plan_buckets(bids, self._costs.draft, rate=1.0)
        return [[step[at] for at in bucket.rows] for bucket in buckets]

    def _read(self, step: Step, width: int) -> None:
        """One draft pass. Spare width goes to lookup guesses, so a copied span takes one pass."""
        requests = [
            (proposal, paths + self._guesses(proposal, paths[0], width - len(paths)))
            for proposal, paths in step
        ]
        feeds = [Feed(p.row, p.text, [path for path in paths if path]) for p, paths in requests]
        logits = torch.cat(self._runner.read(feeds)).to(self._device, torch.float32)
        take_readings(requests, logits, self._choices)
        for proposal, _ in step:
            proposal.row.draft_passes += 1

    def _guesses(self, proposal: Proposal, tip: Path, limit: int) -> list[Path]:
        limit = min(limit, proposal.max_depth - len(tip) - 1)
        if not self._config.lookup or limit <= 0:
            return []
        paths, chance = [], proposal.reach(tip)
        for token, token_chance in proposal.row.lookup.guess(proposal.text, tip, limit):
            chance *= token_chance
            if chance < _GUESS_WORTH_READING:
                break
            tip += (token,)
            paths.append(tip)
        return paths

    def _grow(
        self, proposal: Proposal, path: Path, floor: float, on_bypass: Callable[[], None]
    ) -> list[Path]:
        """Add the tokens that follow a path that has been read, and return the new unread tips."""
        row = proposal.row
        reading = proposal.readings.get(path)
        if reading is None or row.finished:
            return []
        if path == proposal.stem and _bypass(proposal):
            on_bypass()
            children = [proposal.stem]
        else:
            for rank, (token, probability) in enumerate(reading.choices):
                chance = row.controller.calibration.chance(probability, first_choice=rank == 0)
                reach = proposal.reach(path) * chance
                if reach >= floor or reading.gated:
                    proposal.pending[(*path, token)] = reach
            children = proposal.children(path)

        tips = []
        for child in children:
            if len(child) < proposal.max_depth and child[-1] not in row.end_tokens:
                if child in proposal.readings:
                    tips += self._grow(proposal, child, floor, on_bypass)
                elif child not in self._runner.cache.lane(row).guesses:
                    tips.append(child)
        return tips

    def _next_step(
        self, able: Sequence[Proposal], tips: dict[Row, list[Path]], pace: Pace, width: int
    ) -> Step:
        """Take the tips worth extending out of `tips`, if together they pay for a pass."""
        unfinished = [proposal for proposal in able if not proposal.row.finished]
        if not self._config.adaptive_blocks:
            return [(p, [tips[p.row].pop()]) for p in unfinished if tips[p.row]]
        price = pace.price(
            chance for p in able for chance in (*p.pending.values(), *[1.0] * len(p.stem))
        )
        step, promise = [], 0.0
        for proposal in unfinished:
            acceptance = proposal.row.controller.calibration.acceptance
            own = tips[proposal.row]
            own.sort(key=proposal.reach, reverse=True)
            gains = [
                proposal.reach(tip) * acceptance - price for tip in own[: min(width, _BRANCHES)]
            ]
            if gains := [gain for gain in gains if gain > 0]:
                promise += sum(gains)
                step.append((proposal, own[: len(gains)]))
                del own[: len(gains)]
        return step if promise >= pace.rate * pace.costs.draft(len(step)) else []


def _bypass(proposal: Proposal) -> bool:
    """Commit the token after the stem, if the gate and the budget allow it."""
    row, reading = proposal.row, proposal.readings[proposal.stem]
    token, confidence = reading.choices[0]
    n = row.new_tokens + 1
    if not row.controller.may_bypass(confidence, n):
        return False
    if token in row.end_tokens:
        # Checking only this outcome of a draw bends the distribution too, so it is charged.
        reading.gated = reading.distribution is not None
        return False
    row.commit(
        TokenTrace(token, "bypassed", confidence, row.controller.threshold(n), audited=False)
    )
    proposal.stem += (token,)
    return True
