"""The decoding loop: admit rows, run rounds, retire rows. Any batch size, greedy or sampled."""

import contextlib
import itertools
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import torch

from hf_ahsd.accept.commit import commit, judge_at_once, judge_in_order, propose_padding
from hf_ahsd.accept.gate import Gatekeeper
from hf_ahsd.accept.policy import AcceptancePolicy
from hf_ahsd.propose.proposer import Proposer
from hf_ahsd.runner.base import ModelRunner
from hf_ahsd.schedule.horizon import Horizon
from hf_ahsd.schedule.scheduler import Scheduler
from hf_ahsd.sequence.proposal import Proposal
from hf_ahsd.sequence.row import Row


@dataclass
class Engine:
    """Lives for one call, so that nothing learned in one call reaches the next."""

    scheduler: Scheduler
    proposer: Proposer
    gate: Gatekeeper
    target: ModelRunner
    policy: AcceptancePolicy
    slots: int
    horizon: Horizon
    #: Where scores are processed.
    device: torch.device

    def run(self, rows: Iterable[Row], on_commit: Callable[[], None]) -> Iterator[Row]:
        """Yield each row when it is done, while its states are still in the target's cache.

        `on_commit` is called whenever rows have new tokens, and may stop rows.
        """
        waiting = iter(rows)
        active: list[Row] = []
        while active := active + self._admit(itertools.islice(waiting, self.slots - len(active))):
            self._round(active, on_commit)
            for row in active:
                if row.done:
                    yield row
                    self.target.release(row)
                    self.proposer.release(row)
            active = [row for row in active if not row.done]

    @torch.no_grad()
    def _round(self, rows: Sequence[Row], on_commit: Callable[[], None]) -> None:
        """Schedule, propose, gate, forward, accept, commit."""
        depths = self.horizon.depths(rows)
        proposals = [Proposal(row, list(row.tokens), depth) for row, depth in depths.items()]

        for _ in self.draft(proposals):
            # After every step, so that a confident token streams as soon as it is written.
            for proposal in proposals:
                while bypassed := self.gate.admit(proposal):
                    proposal.row.commit(bypassed)
                    on_commit()

        for bucket in self.scheduler.buckets(proposals):
            with _timed(bucket, "verify"):
                self._verify(bucket, on_commit)
            self.proposer.observe(bucket)
        on_commit()
        self.target.commit_accepted((row, row.tokens) for row in rows)

    def draft(self, proposals: Sequence[Proposal]) -> Iterator[None]:
        """Grow the trees for as long as that pays. It pauses after each step."""
        step = self.scheduler.start_round(proposals)
        while step:
            for draft_pass in step:
                with _timed(draft_pass.frontiers, "draft"):
                    (draft_pass.proposer or self.proposer).propose(draft_pass)
            yield
            step = self.scheduler.next_step(step)

    def _admit(self, new: Iterable[Row]) -> list[Row]:
        rows = list(new)
        self.target.admit((row, row.tokens) for row in rows)
        self.proposer.admit(rows)
        for row in rows:
            row.prompt_tokens = len(row.tokens) - self.target.length(row)
        return rows

    def _verify(self, bucket: Sequence[Proposal], on_commit: Callable[[], None]) -> None:
        """One target pass, and the commit of what it accepts."""
        propose_padding(bucket)
        read = self.target.forward([proposal.request(proposal.block) for proposal in bucket])
        for proposal, logits in zip(bucket, read, strict=True):
            proposal.logits = proposal.scores = logits.to(self.device, torch.float32)
            proposal.row.target_passes += not proposal.is_padding
        for cohort in dict.fromkeys(proposal.row.cohort for proposal in bucket):
            own = [proposal for proposal in bucket if proposal.row.cohort is cohort]
            for outcome in (
                judge_at_once(own, self.policy)
                if cohort is None
                else judge_in_order(cohort, own, self.policy, on_commit)
            ):
                commit(outcome, self.gate)


@contextlib.contextmanager
def _timed(proposals: Iterable[Proposal], phase: str) -> Iterator[None]:
    """Share a pass's time out among its rows. It is only reported: the clock decides nothing."""
    rows = [proposal.row for proposal in proposals]
    before = [row.draft_passes if phase == "draft" else row.target_passes for row in rows]
    start = time.perf_counter()
    yield
    share = (time.perf_counter() - start) / len(rows)
    for row, passes in zip(rows, before, strict=True):
        # A model's first pass for a row reads the prompt. Lookup runs no pass at all.
        is_first = not passes and (phase == "verify" or row.draft_passes > 0)
        row.seconds["prefill" if is_first else phase] += share
