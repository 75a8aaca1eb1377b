"""What each budget buys and loses, by counts: one GSM8K problem at a time, recounted."""

import json
from collections import Counter

import torch
from common import Tally, load, parser

import hf_ahsd
from hf_ahsd.evaluation.metrics import TaskScorer
from hf_ahsd.evaluation.recount import recount
from hf_ahsd.models.costs import Costs, PassCost
from hf_ahsd.profile import Profile

# Counts depend on the costs by which blocks are sized, so those are fixed here. They are about
# those of the 360M model in fp32 and of the 135M draft in int8, on two cores.
COSTS = Costs(
    PassCost((1, 2, 4, 8, 16, 32, 64), (112, 145, 190, 215, 255, 340, 550)),
    PassCost((1, 4, 8, 16, 32), (13.5, 15, 18, 25, 39)),
)


def main() -> None:
    arguments = parser(__doc__, data="GSM8K's test.jsonl")
    arguments.add_argument("--budgets", type=float, nargs="+", default=[0, 0.02, 0.1])
    arguments.add_argument("--problems", type=int, default=40)
    arguments.set_defaults(model="HuggingFaceTB/SmolLM2-360M-Instruct", dtype="float32")
    options = arguments.parse_args()
    model, draft, tokenizer = load(options)
    hf_ahsd.pack_weights(model)  # the same numbers, sooner
    lines = options.data.read_text(encoding="utf-8").splitlines()[: options.problems]
    tally, scorer = Tally(options), TaskScorer(["accuracy"], [])

    for budget in options.budgets:
        totals = Counter(tally.results["counts"].get(f"{budget:g}", {}))
        for problem in map(json.loads, lines[totals["problems"] :]):
            chat = [{"role": "user", "content": problem["question"]}]
            prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
            output = hf_ahsd.generate(
                model,
                torch.tensor([prompt], device=model.device),
                assistant_model=draft,
                profile=Profile(COSTS, budget, acceptance=0.75),
                max_new_tokens=256,
                return_dict_in_generate=True,
            )
            tokens, stats = output.sequences[0, len(prompt) :].tolist(), output.ahsd_stats
            [(regrets, _)] = recount(model, prompt, [tokens])
            text = tokenizer.decode(tokens, skip_special_tokens=True)
            totals.update(
                problems=1,
                right=int(scorer(text, [problem["answer"]])["accuracy"]),
                tokens=len(tokens),
                target_passes=stats.target_passes,
                bypassed=stats.bypassed,
                diverged=sum(regret > 0 for regret in regrets),
                regret=sum(regrets),
            )
            tally.results["counts"][f"{budget:g}"] = dict(totals)
            tally.save()
        shares = {key: totals[key] / totals["tokens"] for key in ("bypassed", "diverged", "regret")}
        print(
            f"{budget:g}: {totals['tokens'] / totals['target_passes']:.3f} tokens a pass, {shares}"
        )


if __name__ == "__main__":
    main()
