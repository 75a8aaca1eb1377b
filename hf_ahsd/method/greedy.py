"""The refining check under greedy decoding: accept, relax or correct."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from hf_ahsd.method.proposal import Proposal
from hf_ahsd.method.verdict import Verdict
from hf_ahsd.models.cache import Path
from hf_ahsd.stats import Origin


def judge_greedy(proposals: Sequence[Proposal], scores: Sequence[Tensor]) -> list[list[Verdict]]:
    """`scores` has, for each proposal, a row for its text and then one for each of its paths."""
    trees = [[(), *proposal.paths] for proposal in proposals]
    edges: list[tuple[int, int]] = []  # each token, and the row of scores that judges it
    for paths in trees:
        index = {path: at for at, path in enumerate(paths, len(edges))}
        edges += [(path[-1] if path else 0, index[path[:-1]]) for path in paths]
    table = torch.cat(list(scores))
    tokens, parents = torch.tensor(edges).to(table.device).unbind(1)
    best, choices = table.max(-1)
    regrets = best[parents] - table[parents, tokens]
    found = iter(torch.stack([choices.float(), regrets], -1).tolist())
    return [
        _Judge(proposal, {path: next(found) for path in paths}).verdicts()
        for proposal, paths in zip(proposals, trees, strict=True)
    ]


class _Judge:
    def __init__(self, proposal: Proposal, found: dict[Path, list[float]]) -> None:
        self._proposal = proposal
        #: The target's token after each path, and the regret of each path's last token.
        self._choice = {path: int(choice) for path, (choice, _) in found.items()}
        self._regret = {path: regret for path, (_, regret) in found.items()}

    def verdicts(self) -> list[Verdict]:
        stem = self._proposal.stem
        audits = [self._verdict(stem[:at], token, "bypassed") for at, token in enumerate(stem)]
        spent = sum(audit.divergence > 0 for audit in audits)
        return audits + self._best_route(stem, spent)[1]

    def _best_route(self, path: Path, spent: int) -> tuple[float, list[Verdict]]:
        """The most valuable way on from `path`: tokens gained, less the price of its near-ties."""
        choice = self._choice[path]
        children = self._proposal.children(path)
        own = self._verdict(path, choice, "corrected" if children else "decoded")
        routes = [(1.0, [own])]
        for child in children:
            origin: Origin = "accepted" if child[-1] == choice else "relaxed"
            price = 0.0 if origin == "accepted" else self._relaxing_price(child, spent)
            if price < math.inf:
                verdict = self._verdict(path, child[-1], origin)
                value, rest = self._best_route(child, spent + int(verdict.divergence))
                routes.append((1 + value - price, [verdict, *rest]))
        return max(routes, key=lambda route: route[0])

    def _relaxing_price(self, child: Path, spent: int) -> float:
        proposal, path = self._proposal, child[:-1]
        row, regret = proposal.row, self._regret[child]
        # Where the text ends is the target's decision alone.
        at_end = not row.end_tokens.isdisjoint((child[-1], self._choice[path]))
        is_guess = proposal.readings[path].confidence is None
        if at_end or is_guess or not row.controller.relaxes or not math.isfinite(regret):
            return math.inf
        n = row.new_tokens + len(child) - len(proposal.stem)
        return row.controller.relaxing_price(regret, n, spent)

    def _verdict(self, path: Path, token: int, origin: Origin) -> Verdict:
        reading, choice = self._proposal.readings.get(path), self._choice[path]
        agreement = float(reading is not None and reading.choices[0][0] == choice)
        regret = 0.0 if token == choice else self._regret[(*path, token)]
        return Verdict(token, origin, agreement, float(regret != 0), regret)
