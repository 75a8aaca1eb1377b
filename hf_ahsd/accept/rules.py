"""What one call has asked for, by which its rows are judged."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple, cast

from hf_ahsd.accept.gate import Gatekeeper
from hf_ahsd.accept.policy import AcceptancePolicy
from hf_ahsd.sequence.proposal import Proposal
from hf_ahsd.sequence.row import Row


class Rules(NamedTuple):
    policy: AcceptancePolicy
    gate: Gatekeeper


@dataclass(eq=False, kw_only=True)
class RuledRow(Row):
    rules: Rules


def rules_of(proposal: Proposal) -> Rules:
    return cast(RuledRow, proposal.row).rules


def by_policy(proposals: Iterable[Proposal]) -> dict[AcceptancePolicy, list[Proposal]]:
    """Rows with equal policies are judged together, in one read from the device."""
    groups: dict[AcceptancePolicy, list[Proposal]] = {}
    for proposal in proposals:
        groups.setdefault(rules_of(proposal).policy, []).append(proposal)
    return groups
