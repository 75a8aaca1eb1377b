"""Decodes a set of rows with one target and one source of drafts, round by round."""

import contextlib
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import torch

from hf_ahsd.engine.accept.commit import commit, judge_at_once, judge_in_order, propose_padding
from hf_ahsd.engine.accept.rules import rules_of
from hf_ahsd.engine.prefill import Group, Prefiller
from hf_ahsd.engine.proposer import Proposer
from hf_ahsd.engine.schedule.depth_limit import DepthLimit
from hf_ahsd.engine.schedule.scheduler import Scheduler
from hf_ahsd.engine.sequence.proposal import Proposal
from hf_ahsd.engine.sequence.row import Row
from hf_ahsd.executor.runners.base import ModelRunner
from hf_ahsd.stats import BlockTrace

_IDLE_SECONDS = 0.002


@dataclass
class Speculator:
    """The parts that run rounds, for any batch size, greedy or sampled."""

    scheduler: Scheduler
    proposer: Proposer
    target: ModelRunner
    prefiller: Prefiller
    depth_limit: DepthLimit
    #: Where scores are processed.
    device: torch.device
    #: That of the thread which asked for it. Another thread may run it.
    in_inference_mode: bool = False
    _rounds: int = 0

    @property
    def passes(self) -> tuple[int, int]:
        """The target's and the draft's, so far."""
        return self.target.passes, self.proposer.passes

    def admit(self, rows: Sequence[Row]) -> None:
        self.target.admit([row.as_new()._replace(adapter=row.adapter) for row in rows])
        self.proposer.admit(rows)
        for row in rows:
            row.awaits_draft = False
            if not row.new_tokens:  # or else it was set aside, and has been counted
                row.prompt_tokens = len(row.tokens) - self.target.length(row)

    def release(self, row: Row) -> None:
        self.target.release(row)
        self.proposer.release(row)

    def reset(self) -> None:
        self._rounds = 0
        self.scheduler.reset()
        self.prefiller.reset()

    def step(self, groups: Sequence[Group]) -> Iterator[None]:
        """A chunk of the prompts, and a round for the rest. It pauses when rows have new tokens."""
        ready = [own for own in groups if own[0].lockstep is None or own[0].lockstep.is_ready()]
        if not ready:
            time.sleep(_IDLE_SECONDS)
        elif rows := self.prefiller.read_chunk(ready):
            yield from self._round(rows)

    def _round(self, rows: Sequence[Row]) -> Iterator[None]:
        """Schedule, propose, gate, forward, accept, commit."""
        depths = self.depth_limit.depths(rows)
        proposals = [Proposal(row, list(row.tokens), depth) for row, depth in depths.items()]

        for _ in self.draft(proposals):
            # After every step, so that a confident token streams as soon as it is written.
            for proposal in proposals:
                while bypassed := rules_of(proposal).gate.admit(proposal):
                    proposal.row.commit(bypassed)
                    yield

        self._record(buckets := self.scheduler.buckets(proposals))
        for bucket in buckets:
            with _timed(bucket, "verify"):
                yield from self._verify(bucket)
            self.proposer.observe(bucket)
        yield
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

    def _record(self, buckets: Sequence[Sequence[Proposal]]) -> None:
        """Notes each row's bucket, apart from the rows that have yet to read their prompts."""
        self._rounds += 1
        sizes = [{x.row: 1 + len(x.block) for x in own if x.row.target_passes} for own in buckets]
        if sum(map(len, sizes)) < 2:
            return
        sizes = sorted(filter(None, sizes), key=lambda own: max(own.values()))
        widest = max(sizes[-1].values())
        for number, own in enumerate(sizes):
            width = max(own.values())
            for row, size in own.items():
                row.blocks.append(BlockTrace(self._rounds, number, size, width, widest))

    def _verify(self, bucket: Sequence[Proposal]) -> Iterator[None]:
        """One target pass, and the commit of what it accepts."""
        propose_padding(bucket)
        read = self.target.forward([proposal.request(proposal.block) for proposal in bucket])
        for proposal, logits in zip(bucket, read, strict=True):
            proposal.logits = proposal.scores = logits.to(self.device, torch.float32)
            proposal.row.target_passes += not proposal.is_padding
        for lockstep in dict.fromkeys(proposal.row.lockstep for proposal in bucket):
            own = [proposal for proposal in bucket if proposal.row.lockstep is lockstep]
            for outcomes in (
                [judge_at_once(own)] if lockstep is None else judge_in_order(lockstep, own)
            ):
                for outcome in outcomes:
                    commit(outcome)
                if lockstep is not None:  # whose next column depends on what its criteria say
                    yield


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
