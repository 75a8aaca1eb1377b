"""Tunes budgets without running a model: record what a pair predicts once, then replay it.

A trace follows the target's greedy text. A replay goes on along it after a mismatch too, so it
leaves out what a mismatch does to later text. It has no lookup.
"""

import argparse
from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

import hf_ahsd
from eval.common import load, parser
from hf_ahsd.config import AHSDConfig
from hf_ahsd.drafts.proposers.draft_model import ModelProposer
from hf_ahsd.drafts.proposers.lookup import LookupProposer
from hf_ahsd.engine.params import RowInput, SamplingParams, SpeculationParams
from hf_ahsd.engine.prefill import Prefiller, Reader
from hf_ahsd.engine.rows import build_rows
from hf_ahsd.engine.schedule.depth_limit import DepthLimit
from hf_ahsd.engine.schedule.draft_scheduler import DraftScheduler
from hf_ahsd.engine.speculator import Speculator
from hf_ahsd.evaluation.suites import read_suite
from hf_ahsd.executor.forward.selection import best_forward
from hf_ahsd.executor.runners.base import ForwardRequest, ModelRunner, Texts
from hf_ahsd.executor.runners.slots import SlotRunner
from hf_ahsd.executor.tree import DraftTree
from hf_ahsd.io.data.reader import Source
from hf_ahsd.kernels.timings.curves import Costs, PassCost

CHOICES, VOCABULARY, PROMPT = 4, 256, [0] * 2
#: Milliseconds by width: a CPU without VNNI, one with it, and what a GPU's bandwidth suggests.
COSTS = {
    "dear widths": Costs(
        PassCost((1, 2, 4, 8, 32), (110, 120, 150, 230, 700)), PassCost((1, 8, 32), (12, 18, 55))
    ),
    "cheap widths": Costs(PassCost((1, 8, 32), (51, 55, 105)), PassCost((1, 8, 32), (5.5, 7, 14))),
    "gpu": Costs(PassCost((1, 64, 512), (20, 22, 60)), PassCost((1, 64, 512), (3, 3.3, 9))),
}


@torch.no_grad()
def logits_along(model: Any, prompt: list[int], text: list[int]) -> Tensor:
    tree = DraftTree()
    request = ForwardRequest(0, prompt, tree, tree.add_chain(text[:-1]))
    return SlotRunner(best_forward(model), slots=1).forward([request])[0].float()


def record(options: argparse.Namespace) -> None:
    """For each position: the draft's best probabilities, their regrets, and the target's doubt."""
    model, draft, tokenizer = load(options)
    for each in (model, draft):
        hf_ahsd.pack_weights(each, precision="int8")
    examples = read_suite(options.suite, Source(str(options.data)))[:: options.every]
    chats = [[{"role": "user", "content": each.prompt}] for each in examples[: options.answers]]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
    arguments = {"assistant_model": draft, "max_divergence": 0, "max_new_tokens": 256}
    traces = []
    for prompt, answer in zip(
        prompts, hf_ahsd.generate_batch(model, prompts, **arguments), strict=True
    ):
        target = logits_along(model, prompt, answer.tokens)
        chances, tokens = logits_along(draft, prompt, answer.tokens).softmax(-1).topk(CHOICES)
        best = target.amax(-1, keepdim=True)
        traces.append((chances, best - target.gather(1, tokens), target.logsumexp(-1) - best[:, 0]))
    torch.save(traces, options.output)


class Replayed(ModelRunner):
    """Answers from a table with a row of logits for each position, and adds up what that costs."""

    def __init__(self, table: Tensor, cost: PassCost) -> None:
        self._table, self._cost, self._read = table, cost, len(PROMPT) - 1
        self.milliseconds = 0.0

    def length(self, row: Any) -> int:
        return self._read

    def forward(self, requests: Sequence[ForwardRequest]) -> list[Tensor]:
        [(_, text, tree, nodes)] = requests
        unread, self._read = len(text) - self._read, len(text)
        self.milliseconds += self._cost(min(unread, 2) + len(nodes))
        depths = [0] * bool(unread) + [tree.depths[node] for node in nodes]
        return [self._table[[len(text) - len(PROMPT) + depth for depth in depths]]]

    def commit_accepted(self, texts: Texts) -> None:
        for _, text in texts:
            self._read = len(text) - 1


def replay(
    chances: Tensor, regrets: Tensor, doubts: Tensor, costs: Costs, config: AHSDConfig
) -> Counter[str]:
    rest = (1 - chances.sum(1, keepdim=True)).clamp(min=1e-9) / (VOCABULARY - CHOICES)
    drafts = torch.cat(
        [chances, rest.minimum(chances[:, -1:] / 2).expand(-1, VOCABULARY - CHOICES)], 1
    ).log()
    targets = torch.nn.functional.pad(-regrets, (0, VOCABULARY - CHOICES), value=-99)
    targets[:, -1] = torch.where(regrets.amin(1) > 0, 0, -99)  # a token that the draft missed
    unnamed = (doubts.exp() - targets.exp().sum(1)).clamp(min=1e-9) / (VOCABULARY - CHOICES - 1)
    targets[:, CHOICES:-1] = unnamed.log()[:, None]
    target, draft = Replayed(targets, costs.target), Replayed(drafts, costs.draft)
    depth_limit, cpu = DepthLimit(32, 2**20), torch.device("cpu")
    scheduler = DraftScheduler(
        target, draft, LookupProposer(config.lookup), costs, config, depth_limit, 2**20
    )
    proposer, prefiller = ModelProposer(draft, False, cpu), Prefiller(Reader(target, 1))
    speculator = Speculator(scheduler, proposer, target, prefiller, depth_limit, cpu)
    sampling, speculation = (
        SamplingParams(max_new_tokens=len(chances)),
        SpeculationParams(config=config),
    )
    [row] = build_rows(
        [RowInput(PROMPT)], sampling, speculation, torch.tensor([PROMPT]), VOCABULARY
    )
    while not row.done:
        list(speculator.step([[row]]))
    stats = row.stats(keep_trace=False)
    counts = {
        key: getattr(stats, key)
        for key in ("new_tokens", "target_passes", "bypassed", "relaxed", "diverged", "regret")
    }
    return Counter(counts, milliseconds=target.milliseconds + draft.milliseconds)


def report(options: argparse.Namespace) -> None:
    traces = torch.load(options.output)
    for name, costs in COSTS.items():
        exact = 0.0
        for budget in (0, 0.02, 0.1, "balanced"):
            config, totals = AHSDConfig(max_divergence=budget, lookup=False), Counter[str]()
            for trace in traces:
                totals.update(replay(*trace, costs, config))
            exact, tokens = exact or totals["milliseconds"], totals.pop("new_tokens")
            speed = exact / totals.pop("milliseconds")
            shares = ", ".join(f"{key} {value / tokens:.4f}" for key, value in totals.items())
            print(f"{name}, budget {budget}: {tokens} tokens, {speed:.3f}x exact mode, {shares}")


if __name__ == "__main__":
    arguments = parser(__doc__, data="the suite's data")
    arguments.add_argument("action", choices=("record", "replay"))
    arguments.add_argument("--suite", default="gsm8k")
    arguments.add_argument("--answers", type=int, default=40)
    arguments.add_argument("--every", type=int, default=1, help="take only every n-th prompt")
    options = arguments.parse_args()
    (record if options.action == "record" else report)(options)
