"""The decoding loop: admit rows, run rounds, retire rows. Any batch size, greedy or sampled."""

import contextlib
import itertools
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from hf_ahsd.method.commit import commit_verdicts
from hf_ahsd.method.gatekeeper import Gatekeeper
from hf_ahsd.method.horizon import Horizon
from hf_ahsd.method.in_order import by_cohort, commit_in_order, propose_padding
from hf_ahsd.method.policy import AcceptancePolicy
from hf_ahsd.method.proposal import Proposal
from hf_ahsd.method.proposer import Proposer
from hf_ahsd.method.row import Row
from hf_ahsd.method.scheduler import Scheduler
from hf_ahsd.method.scoring import score
from hf_ahsd.models.adapter import ModelAdapter
from hf_ahsd.tree import ROOT


@dataclass
class Engine:
    """Lives for one call, so that nothing learned in one call reaches the next."""

    scheduler: Scheduler
    proposer: Proposer
    gate: Gatekeeper
    target: ModelAdapter
    policy: AcceptancePolicy
    slots: int
    horizon: Horizon
    #: Where scores are processed.
    device: torch.device
    #: What runs the target, as the statistics name it.
    kernels: str = "torch"
    core_forward: bool = False

    def run(
        self, rows: Iterable[Row], on_commit: Callable[[], None] = lambda: None
    ) -> Iterator[Row]:
        """Yield each row when it is done, while its states are still in the target's cache.

        `on_commit` is called whenever rows have new tokens, and may stop rows.
        """
        waiting = iter(rows)
        active: list[Row] = []
        while active := active + self._admit(
            [*itertools.islice(waiting, self.slots - len(active))]
        ):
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

        step = self.scheduler.start_round(proposals)
        while step:
            for draft_pass in step:
                with _timed(draft_pass.frontiers, "draft"):
                    self.proposer.propose(draft_pass)
            # After every step, so that a confident token streams as soon as it is written.
            for proposal in proposals:
                while bypassed := self.gate.admit(proposal):
                    proposal.row.commit(bypassed)
                    on_commit()
            step = self.scheduler.next_step(step)

        for bucket in self.scheduler.buckets(proposals):
            with _timed(bucket, "verify"):
                scores = self._verify(bucket, on_commit)
            self.proposer.observe(bucket, scores)
        on_commit()
        self.target.commit_accepted((row, row.tokens) for row in rows)

    def _admit(self, rows: list[Row]) -> list[Row]:
        self.target.admit((row, row.tokens) for row in rows)
        self.proposer.admit(rows)
        for row in rows:
            row.prompt_tokens = len(row.tokens) - self.target.length(row)
        return rows

    def _verify(self, bucket: Sequence[Proposal], on_commit: Callable[[], None]) -> list[Tensor]:
        """One target pass. Returns each row's scores: [1 + its block, vocabulary]."""
        cohorts = by_cohort(bucket)
        for cohort, members in cohorts.items():
            propose_padding(cohort, members)
        read = self.target.forward([proposal.request(proposal.block) for proposal in bucket])
        logits = {p: x.to(self.device, torch.float32) for p, x in zip(bucket, read, strict=True)}
        if cohorts:
            for cohort, members in cohorts.items():
                own = {proposal: logits[proposal] for proposal in members}
                commit_in_order(cohort, own, self.policy, self.gate, on_commit)
            return list(logits.values())

        scores = [score(each, [ROOT, *each.block], logits[each]).final for each in bucket]
        verdicts = self.policy.accept(bucket, scores)
        for at, proposal in enumerate(bucket):
            commit_verdicts(proposal, verdicts[at], self.gate, logits[proposal], scores[at])
        return scores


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
