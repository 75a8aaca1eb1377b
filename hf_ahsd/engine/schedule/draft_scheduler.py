"""Decides whether a draft model runs in a round, and for how many steps."""

import statistics
import sys
from collections.abc import Sequence
from dataclasses import dataclass

from hf_ahsd.config import AHSDConfig
from hf_ahsd.engine.proposer import DraftPass, Proposer
from hf_ahsd.engine.schedule.buckets import TokenDemand, plan_buckets
from hf_ahsd.engine.schedule.depth_limit import DepthLimit
from hf_ahsd.engine.schedule.pacing import Backoff, Pace, ThroughputTracker
from hf_ahsd.engine.schedule.scheduler import Scheduler, Step
from hf_ahsd.engine.sequence.proposal import Proposal
from hf_ahsd.engine.sequence.row import Row
from hf_ahsd.executor.runners.base import ModelRunner
from hf_ahsd.executor.tree import ROOT
from hf_ahsd.kernels.timings.curves import Costs
from hf_ahsd.stats import DRAFT_TOO_COSTLY

_BRANCHES = 3  # nodes that one step may extend in each row; a fourth is seldom on the kept path
_WIDEST_STEP = 12  # tokens a row; past this, lookup guesses are mostly read in vain
_STEP_COST_LIMIT = 1.6  # a wide step may cost this many times a narrow one, so less than two
_USUAL_ANSWER = 128  # tokens; `max_new_tokens` is often far more than an answer takes
_TOKENS_BY_LOOKUP = 3  # a first guess at a pass's tokens, as when an answer quotes its prompt
_TRIAL_SHARE = 0.5  # that guess weighs as much as the passes in this share of a draft's prefill


@dataclass
class _Drafting:
    """A round in which the draft runs."""

    proposals: Sequence[Proposal]
    #: The pace that the costs and the draft's record promise.
    pace: Pace
    #: For each row that drafts, the nodes that the draft could read next.
    unread: dict[Proposal, list[int]]
    width: int
    steps: int = 0

    def promised(self) -> float:
        """The tokens that the round's passes should have brought, at its pace."""
        costs, width = self.pace.costs, sum(1 + len(p.block) for p in self.proposals)
        return self.pace.rate * (costs.target(width) + costs.drafting(self.pace.rows, self.steps))

    def delivered(self) -> int:
        return sum(len(p.row.tokens) - len(p.text) for p in self.proposals)


class DraftScheduler(Scheduler):
    """Each step reads the most promising nodes of every row, until a step no longer pays."""

    def __init__(
        self,
        target: ModelRunner,
        draft: ModelRunner,
        lookup: Proposer,
        costs: Costs,
        config: AHSDConfig,
        depth_limit: DepthLimit,
        draft_context: int,
        chunk_size: int = sys.maxsize,
    ) -> None:
        """`lookup` adds to the draft's blocks, and stands in while the draft rests.

        In one round, the draft reads at most `chunk_size` tokens of the rows' texts.
        """
        super().__init__(target, costs.target, config, depth_limit)
        self._costs = costs
        self._draft = draft
        self._draft_context = draft_context
        self._chunk_size = chunk_size
        self._lookup = lookup
        self.reset()

    def reset(self) -> None:
        self._backoff = Backoff()
        self._throughput = ThroughputTracker()
        self._drafting: _Drafting | None = None

    def start_round(self, proposals: Sequence[Proposal]) -> Step:
        if (last := self._drafting) is not None:
            self._throughput.record(last.promised(), last.delivered())
            self._drafting = None
        acceptance = statistics.fmean(proposal.row.estimator.acceptance for proposal in proposals)
        longest = max(len(proposal.text) for proposal in proposals)
        costs = self._costs.in_round(len(proposals), longest, max(map(self._own_length, proposals)))
        self._pace = Pace.best(costs, len(proposals), acceptance)
        able = [
            each for each in proposals if not each.row.follows_prediction and self._has_room(each)
        ]
        if self._draft.follows_target:
            able = [proposal for proposal in able if self._target_has_read(proposal)]
        able = self._within_chunk(able) if able and self._should_draft(able, acceptance) else []
        if not able:
            return [each._replace(proposer=self._lookup) for each in super().start_round(proposals)]

        unread: dict[Proposal, list[int]] = {proposal: [] for proposal in able}
        self._drafting = _Drafting(proposals, self._pace, unread, self._step_width(len(able)))
        self._pace = self._throughput.temper(self._pace)
        return self._passes({proposal: [ROOT] for proposal in able}, self._drafting.width)

    def next_step(self, step: Step) -> Step:
        """The draft's next step. After its last, lookup gets one."""
        if (drafting := self._drafting) is None or step[0].proposer is self._lookup:
            return []
        drafting.steps += 1
        for proposal, nodes in self._grow_blocks(step).items():
            depths, reach = proposal.tree.depths, self._costs.reach
            drafting.unread[proposal] += [node for node in nodes if depths[node] < reach]
        going = {p: nodes for p, nodes in drafting.unread.items() if nodes and not p.row.finished}
        if self._config.adaptive_blocks:
            frontiers, with_room = self._frontiers_that_pay(drafting, going), drafting.proposals
        else:
            frontiers = {proposal: [nodes.pop()] for proposal, nodes in going.items()}
            with_room = [each for each in drafting.proposals if each not in drafting.unread]
        return self._passes(frontiers, drafting.width) or self._lookup_step(with_room, self._lookup)

    def _has_room(self, proposal: Proposal) -> bool:
        room = self._draft_context - self._depth_limit.columns(row := proposal.row) + 1
        is_prefill = self._depth_limit.is_prefill(row)
        if room <= 0:
            proposal.row.note_rest("the prompt is longer than the draft's context")
        elif proposal.max_depth <= 0 and (row.remaining == 1 or not is_prefill):
            proposal.row.note_rest("the limits on length leave no room for a draft token")
        if room > 0:
            proposal.max_depth = min(proposal.max_depth, room)
        return min(room, proposal.max_depth) > 0

    def _target_has_read(self, proposal: Proposal) -> bool:
        row = proposal.row
        return bool(row.target_passes) and not self._target.backlog(row, proposal.text)

    def _within_chunk(self, able: list[Proposal]) -> list[Proposal]:
        """The other rows go without the draft until it has caught up with their texts."""
        backlogs = {each: self._draft.backlog(each.row, each.text) for each in able}
        total = 0
        for proposal in sorted(able, key=backlogs.__getitem__):
            total += backlogs[proposal]
            proposal.row.awaits_draft = total > self._chunk_size
        return [proposal for proposal in able if not proposal.row.awaits_draft]

    def _own_length(self, proposal: Proposal) -> int:
        return len(proposal.text) - self._draft.skipped(proposal.row)

    def _unread(self, proposal: Proposal) -> int:
        return len(proposal.text) - self._draft.length(proposal.row)

    def _cost_of_catching_up(self, able: Sequence[Proposal]) -> float:
        """The milliseconds in which the draft would read what it has missed of these texts."""
        cost, rows = self._costs.reading, self._pace.rows
        ends = [self._own_length(each) - 1 for each in able]
        missed = [(end + 1 - self._unread(x), end) for x, end in zip(able, ends, strict=True)]
        products = cost(rows + sum(end - start for start, end in missed)) - cost(rows)
        return products + sum(cost.prefill_attention(start, end) for start, end in missed)

    def _tokens_to_draft(self, row: Row, catching_up: float) -> float:
        """How many tokens to expect that would each take a target pass without the draft.

        Lookup is taken to do well until the row shows otherwise. The more that catching up
        would cost, the more passes it takes to show that.
        """
        to_come = min(row.remaining, _USUAL_ANSWER + row.new_tokens)
        if not self._config.lookup:
            return to_come
        target_pass = self._pace.costs.target(self._pace.rows)
        prior_passes = 1 + _TRIAL_SHARE * max(catching_up, 0) / target_pass
        tokens = row.new_tokens + prior_passes * _TOKENS_BY_LOOKUP
        return to_come * (row.target_passes + prior_passes) / tokens

    def _should_draft(self, able: Sequence[Proposal], acceptance: float) -> bool:
        pace = self._pace
        catching_up = self._cost_of_catching_up(able)
        tokens = sum(self._tokens_to_draft(proposal.row, catching_up) for proposal in able)
        if not self._config.adaptive_blocks or tokens * pace.saving() > catching_up:
            return True

        def would_repay(supposed: float) -> bool:
            return tokens * Pace.best(pace.costs, pace.rows, supposed).saving() > catching_up

        # A draft that only breaks even on average still pays on easy text, with half the errors.
        on_easy_text = (1 + max(proposal.row.usual_acceptance for proposal in able)) / 2
        if not would_repay(on_easy_text):
            reason = self._why_it_cannot_pay(on_easy_text)
            for proposal in able:
                proposal.row.note_rest(reason)
            return False
        # Doubtful blocks are dropped unverified, so a middling draft is worth a step each round.
        if would_repay(1 - (1 - acceptance) ** 2) or self._backoff.due(acceptance):
            return True
        for proposal in able:
            proposal.row.note_rest("the draft was resting, after too many of its tokens failed")
        return False

    def _why_it_cannot_pay(self, acceptance: float) -> str:
        def pays(rows: int) -> bool:
            return Pace.best(self._pace.costs, rows, acceptance).saving() > 0

        if pays(self._pace.rows):
            return "the draft would save less time than it takes to read the prompt"
        if pays(1):
            return "a batch of this size leaves the target no spare width for draft tokens"
        return DRAFT_TOO_COSTLY.format(self._costs.draft(1) / self._costs.target(1))

    def _step_width(self, rows: int) -> int:
        cost = self._costs.in_round(rows, 0, 0).further_step
        limit = _STEP_COST_LIMIT * cost(rows)
        return max(width for width in range(1, _WIDEST_STEP + 1) if cost(rows * width) <= limit)

    def _frontiers_that_pay(
        self, drafting: _Drafting, going: dict[Proposal, list[int]]
    ) -> dict[Proposal, list[int]]:
        """Take the nodes worth extending out of `going`, if together they pay for a pass."""
        price = self._pace.min_acceptance_prob(
            chance
            for p in drafting.unread
            for chance in (*p.pending.values(), *[1.0] * len(p.bypassed_prefix))
        )
        frontiers, promise = {}, 0.0
        for proposal, nodes in going.items():
            nodes.sort(key=proposal.acceptance_prob, reverse=True)
            gains = [
                proposal.acceptance_prob(node) * proposal.row.estimator.acceptance - price
                for node in nodes[: min(drafting.width, _BRANCHES)]
            ]
            if gains := [gain for gain in gains if gain > 0]:
                promise += sum(gains)
                frontiers[proposal] = nodes[: len(gains)]
                del nodes[: len(gains)]
        cost = self._pace.rate * self._pace.costs.further_step(len(frontiers))
        return frontiers if promise >= cost else {}

    def _passes(self, frontiers: dict[Proposal, list[int]], width: int) -> Step:
        """A row with a prompt to read must not pad the others to its length."""
        proposals = list(frontiers)
        demands = [TokenDemand(self._unread(proposal) + 1) for proposal in proposals]
        split = self._depth_limit.lockstep_width is None
        return [
            DraftPass({proposals[at]: frontiers[proposals[at]] for at in rows}, width)
            for rows, _ in plan_buckets(demands, self._costs.reading, rate=1.0, split=split)
        ]
