"""Sizes each row's block, and groups the blocks into target passes."""

from collections.abc import Sequence

from hf_ahsd.config import AHSDConfig
from hf_ahsd.engine.proposer import DraftPass, Proposer
from hf_ahsd.engine.schedule.buckets import TokenDemand, plan_buckets
from hf_ahsd.engine.schedule.depth_limit import DepthLimit, are_in_lockstep
from hf_ahsd.engine.schedule.pacing import Pace
from hf_ahsd.engine.sequence.proposal import Proposal
from hf_ahsd.executor.runners.base import ModelRunner
from hf_ahsd.kernels.timings.curves import Costs, PassCost

#: The draft passes that can run before the gate and the scheduler have to look again.
Step = list[DraftPass]

_FREE = PassCost((1, 2), (0.0, 0.0))
_LOOKUP_ACCEPTANCE = 0.3  # over all positions, most of which have no match


class Scheduler:
    """Plans rounds for a proposer that answers in one step, at a cost that no plan can change."""

    def __init__(
        self, target: ModelRunner, cost: PassCost, config: AHSDConfig, depth_limit: DepthLimit
    ) -> None:
        self._target = target
        self._costs = Costs(cost, _FREE)
        self._config = config
        self._depth_limit = depth_limit
        self._pace = Pace.best(self._costs, 1, _LOOKUP_ACCEPTANCE)

    def reset(self) -> None:
        """Forget what earlier rounds have shown, so that no call depends on the one before."""

    def start_round(self, proposals: Sequence[Proposal]) -> Step:
        """Set the pace by which the round's tokens are weighed, and plan its first step."""
        rows, longest = len(proposals), max(len(proposal.text) for proposal in proposals)
        costs = Costs(self._costs.target.in_round(rows, longest), _FREE)
        self._pace = Pace.best(costs, rows, _LOOKUP_ACCEPTANCE)
        return self._lookup_step(proposals)

    def next_step(self, step: Step) -> Step:
        """Take the step's promising candidates into the blocks, and plan another if it pays."""
        self._grow_blocks(step)
        return []

    def buckets(self, proposals: Sequence[Proposal]) -> list[list[Proposal]]:
        """Group the proposals into passes, and cut each down to its bucket's width."""
        for proposal in proposals:
            if proposal.row.finished:  # on a bypassed token: only the audit is left
                del proposal.bypassed_prefix[len(proposal.row.tokens) - len(proposal.text) :]
                proposal.pending.clear()
        waiting = [proposal for proposal in proposals if proposal.row.needs_pass]
        if self._depth_limit.lockstep_width is not None or are_in_lockstep(
            [p.row for p in waiting]
        ):
            return self._plan(waiting, split=False)
        if self._config.block_buckets:
            return self._plan(waiting, split=True)
        started = [proposal for proposal in waiting if proposal.row.target_passes]
        fresh = [proposal for proposal in waiting if not proposal.row.target_passes]
        return self._plan(started, split=False) + self._plan(fresh, split=True)  # by prompt length

    def _lookup_step(self, proposals: Sequence[Proposal], lookup: Proposer | None = None) -> Step:
        """A step for guesses that cost no pass, and so take whatever room pays in the blocks."""
        able = (each for each in proposals if self._config.lookup or each.row.prediction)
        frontiers = {
            each: [each.tip, *each.pending]
            for each in able
            if each.max_depth > 0 and not each.row.finished
        }
        if not frontiers:
            return []
        step = DraftPass(frontiers, self._depth_limit.max_block, lookup)
        return [step._replace(price=self._pace.price) if self._config.adaptive_blocks else step]

    def _grow_blocks(self, step: Step) -> dict[Proposal, list[int]]:
        """Returns each row's new nodes that the proposer has yet to read."""
        floor = self._pace.min_acceptance_prob() if self._config.adaptive_blocks else 0.0
        return {
            proposal: _grow_block(proposal, frontier, floor)
            for draft_pass in step
            for proposal, frontier in draft_pass.frontiers.items()
        }

    def _plan(self, proposals: Sequence[Proposal], split: bool) -> list[list[Proposal]]:
        demands = [self._demand(proposal) for proposal in proposals]
        buckets = plan_buckets(demands, self._pace.costs.target, self._pace.rate, split)
        for members, width in buckets:
            if len(members) == 1 and not self._target.length(proposals[members[0]].row):
                proposals[members[0]].keep_chain()  # a lone prompt then needs no mask
            for at in members:
                required, optional = demands[at]
                if required + len(optional) > width:
                    proposals[at].keep_best(width - required)
        return [[proposals[at] for at in bucket.rows] for bucket in buckets]

    def _demand(self, proposal: Proposal) -> TokenDemand:
        proposal.keep_best(self._depth_limit.max_block - len(proposal.bypassed_prefix))
        unread = max(len(proposal.text) - self._target.length(proposal.row), 1)
        required = unread + len(proposal.bypassed_prefix)
        if not self._config.adaptive_blocks:
            return TokenDemand(required + len(proposal.pending))
        return TokenDemand(required, list(proposal.pending.values()))


def _grow_block(proposal: Proposal, frontier: Sequence[int], floor: float) -> list[int]:
    """Depth first from the frontier, add each candidate whose chance reaches `floor`."""
    estimator, unread = proposal.row.estimator, []
    # While nothing is pending, the gate may have moved the tip past the frontier.
    stack = list(reversed(frontier)) if proposal.pending else [proposal.tip]
    while stack and not proposal.row.finished:
        if proposal.is_leaf(node := stack.pop()):
            continue
        if node not in proposal.predictions:
            unread.append(node)
        elif prediction := proposal.predictions[node]:
            for rank, child in enumerate(prediction.candidates):
                own = estimator.acceptance_prob(proposal.tree.probabilities[child], rank == 0)
                chance = proposal.acceptance_prob(node) * own
                if chance >= floor:
                    proposal.pending[child] = chance
            stack += (each for each in reversed(prediction.candidates) if each in proposal.pending)
    return unread
