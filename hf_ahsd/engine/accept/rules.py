"""What one call has asked for, by which its rows' guesses are made and let through."""

from dataclasses import dataclass
from typing import NamedTuple, cast

from hf_ahsd.engine.accept.gate import Gatekeeper
from hf_ahsd.engine.sequence.proposal import Proposal
from hf_ahsd.engine.sequence.row import Row


class Rules(NamedTuple):
    gate: Gatekeeper
    #: How many of the draft's tokens are candidates at each position.
    choices: int = 1
    #: For the draft's probabilities. It changes none of its choices.
    temperature: float = 1.0


@dataclass(eq=False, kw_only=True)
class RuledRow(Row):
    rules: Rules


def rules_of(proposal: Proposal) -> Rules:
    return cast(RuledRow, proposal.row).rules
