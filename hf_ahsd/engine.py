"""The decoding loop: admit rows, step them, retire them. Any batch size, greedy or sampled."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch

from hf_ahsd.config import AHSDConfig
from hf_ahsd.method.buckets import Bid, plan_buckets
from hf_ahsd.method.greedy import judge_greedy
from hf_ahsd.method.pacing import Pace
from hf_ahsd.method.proposal import Proposal
from hf_ahsd.method.row import Row
from hf_ahsd.method.sampling import judge_sampled
from hf_ahsd.method.scoring import score
from hf_ahsd.method.verdict import apply_verdicts
from hf_ahsd.models.runner import Feed, Runner


class Drafter(Protocol):
    @property
    def passes(self) -> int: ...

    def propose(self, proposals: Sequence[Proposal], on_bypass: Callable[[], None]) -> Pace: ...

    def release(self, row: Row) -> None: ...


@dataclass
class Engine:
    """Lives for one call, so that nothing learned in one call reaches the next."""

    target: Runner
    drafter: Drafter
    config: AHSDConfig
    slots: int
    max_block: int
    #: How many positions the target has.
    context: int
    #: Where scores are processed.
    device: torch.device

    def run(
        self, rows: Iterable[Row], on_commit: Callable[[], None] = lambda: None
    ) -> Iterator[Row]:
        """Yield each row when it is done, while its states are still in the target's cache.

        `on_commit` is called whenever rows have new tokens, and may stop rows.
        """
        waiting = iter(rows)
        active: list[Row] = []
        while active := active + list(itertools.islice(waiting, self.slots - len(active))):
            self._step(active, on_commit)
            for row in active:
                if row.done:
                    yield row
                    self.target.cache.release(row)
                    self.drafter.release(row)
            active = [row for row in active if not row.done]

    @torch.no_grad()
    def _step(self, rows: Sequence[Row], on_commit: Callable[[], None]) -> None:
        proposals = [self._open(row) for row in rows]
        pace = self.drafter.propose(proposals, on_commit)
        for proposal in proposals:
            if proposal.row.finished:  # on a bypassed token: only the audit is left
                proposal.stem = tuple(proposal.row.tokens[len(proposal.text) :])
                proposal.pending.clear()
        for bucket in self._buckets([p for p in proposals if not p.row.done], pace):
            self._verify(bucket)
        self.target.cache.settle([(row, row.tokens) for row in rows])
        on_commit()

    def _open(self, row: Row) -> Proposal:
        depth = min(self.max_block, row.remaining - 1)  # the target adds one token of its own
        if len(row.tokens) <= self.context:
            depth = min(depth, self.context - len(row.tokens))
        return Proposal(row, list(row.tokens), max_depth=depth)

    def _buckets(self, proposals: Sequence[Proposal], pace: Pace) -> list[list[Proposal]]:
        """Group the proposals into passes, and cut each down to its bucket's width."""
        groups = [(proposals, True)]
        if not self.config.block_buckets:  # prompts are still kept apart by length
            started = [proposal for proposal in proposals if proposal.row.target_passes]
            fresh = [proposal for proposal in proposals if not proposal.row.target_passes]
            groups = [(started, False), (fresh, True)]
        buckets = []
        for group, split in groups:
            bids = [self._bid(proposal) for proposal in group]
            for members, width in plan_buckets(bids, pace.costs.target, pace.rate, split):
                for at in members:
                    optional = min(width - bids[at].required, len(bids[at].chances))
                    group[at].keep_best(len(group[at].pending) - len(bids[at].chances) + optional)
                buckets.append([group[at] for at in members])
        return buckets

    def _bid(self, proposal: Proposal) -> Bid:
        proposal.keep_best(self.max_block - len(proposal.stem))
        unread = len(proposal.text) - self.target.cache.length(proposal.row)
        if proposal.is_drawn or not self.config.adaptive_blocks:
            return Bid(unread + len(proposal.paths))
        return Bid(unread + len(proposal.stem), list(proposal.pending.values()))

    def _verify(self, bucket: Sequence[Proposal]) -> None:
        """One target pass audits the bypassed tokens and checks the pending ones."""
        read = self.target.read([Feed(p.row, p.text, p.paths) for p in bucket])
        logits = [rows.to(self.device, torch.float32) for rows in read]
        scores = [score(p, [(), *p.paths], rows)[1] for p, rows in zip(bucket, logits, strict=True)]
        judge = judge_greedy if bucket[0].row.generator is None else judge_sampled
        for at, verdicts in enumerate(judge(bucket, scores)):
            apply_verdicts(bucket[at], verdicts, logits[at], scores[at])
            bucket[at].row.target_passes += 1
