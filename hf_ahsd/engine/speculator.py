"""The decoding loop: admit rows, run rounds, retire rows. Any batch size, greedy or sampled."""

import contextlib
import itertools
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import torch

from hf_ahsd.accept.commit import commit, judge_at_once, judge_in_order, propose_padding
from hf_ahsd.accept.rules import rules_of
from hf_ahsd.propose.proposer import Proposer
from hf_ahsd.runner.base import ModelRunner
from hf_ahsd.schedule.horizon import Horizon
from hf_ahsd.schedule.scheduler import Scheduler
from hf_ahsd.sequence.proposal import Proposal
from hf_ahsd.sequence.row import Row


@dataclass
class Engine:
    """It lives for one call, or for as long as the calls that share it overlap."""

    scheduler: Scheduler
    proposer: Proposer
    target: ModelRunner
    slots: int
    horizon: Horizon
    #: Where scores are processed.
    device: torch.device
    #: If set, a prompt is read in pieces of this many tokens, between the other rows' rounds.
    piece: int | None = None
    rows: list[Row] = field(default_factory=list)

    def run(self, rows: Iterable[Row], on_commit: Callable[[], None]) -> Iterator[Row]:
        """Yield each row when it is done, while its states are still in the target's cache."""
        waiting = iter(rows)
        while self.admit(list(itertools.islice(waiting, self.slots - len(self.rows)))):
            self.step(on_commit)
            for row in [row for row in self.rows if row.done]:
                yield row
                self.release(row)

    def admit(self, rows: Sequence[Row]) -> bool:
        """Returns whether there is work."""
        if rows:
            self.target.admit((row, row.tokens) for row in rows)
            self.proposer.admit(rows)
        for row in rows:
            row.prompt_tokens = len(row.tokens) - self.target.length(row)
        self.rows += rows
        return bool(self.rows)

    def release(self, row: Row) -> None:
        self.rows.remove(row)
        self.target.release(row)
        self.proposer.release(row)

    @torch.no_grad()
    def step(self, on_commit: Callable[[], None]) -> None:
        """`on_commit` is called whenever rows have new tokens, and may stop rows."""
        unread = self._read_ahead(self.piece) if self.piece else []
        if rows := [row for row in self.rows if row not in unread]:
            self._round(rows, on_commit)

    def _read_ahead(self, piece: int) -> list[Row]:
        """Read prompts, oldest first, up to one piece in all. Returns the rows that must wait."""
        new, left = [row for row in self.rows if not row.target_passes], piece
        for at, row in enumerate(new):
            if (unread := len(row.tokens) - self.target.length(row)) > left:
                if at == 0:
                    start = time.perf_counter()
                    self.target.read_ahead(row, row.tokens, piece)
                    row.seconds["prefill"] += time.perf_counter() - start
                return new[at:]
            left -= unread
        return []

    def _round(self, rows: Sequence[Row], on_commit: Callable[[], None]) -> None:
        """Schedule, propose, gate, forward, accept, commit."""
        depths = self.horizon.depths(rows)
        proposals = [Proposal(row, list(row.tokens), depth) for row, depth in depths.items()]

        for _ in self.draft(proposals):
            # After every step, so that a confident token streams as soon as it is written.
            for proposal in proposals:
                while bypassed := rules_of(proposal).gate.admit(proposal):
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
                judge_at_once(own) if cohort is None else judge_in_order(cohort, own, on_commit)
            ):
                commit(outcome)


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
