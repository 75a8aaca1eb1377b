"""Calls that people really make, in exact mode: a JSON schema, sampling, and a shared prefix."""

import argparse
import functools
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

import hf_ahsd
from eval.common import Tally, load, parser, rotated, spec_bench
from hf_ahsd.evaluation.timing import measure_costs
from hf_ahsd.executor.profile import Profile
from hf_ahsd.frontend.schema.grammar import schema_processor
from hf_ahsd.io.loading.pair import Pair
from hf_ahsd.io.loading.setup import Setup
from hf_ahsd.support.tokens import left_pad

FIELDS = {"name": "string", "age": "integer", "city": "string", "occupation": "string"}
SCHEMA = {
    "type": "object",
    "properties": {name: {"type": kind} for name, kind in FIELDS.items()},
    "required": list(FIELDS),
    "additionalProperties": False,
}
# Made-up records, put together from these parts.
NAMES = ("Ada Okafor", "Bruno Lindqvist", "Chen Wei", "Dolores Ibarra", "Emeka Novak")
JOBS = ("nurse", "civil engineer", "baker", "history teacher")
CITIES = ("Lisbon", "Nairobi", "Buenos Aires", "Osaka", "Tallinn", "Montreal", "Perth")
WORDINGS = (
    "{name}, {age}, works as a {job} in {city}.",
    "After years abroad, the {age}-year-old {job} {name} has settled in {city}.",
    "In {city} we met {name}, a {job} who has just turned {age}.",
)
SAMPLING = {"do_sample": True, "temperature": 0.8, "top_p": 0.95, "max_new_tokens": 128}
SAMPLED_TOKENS = 3000
PREFIX_TOKENS, ROWS, BATCH = 400, 40, 8


def chat(tokenizer: Any, text: str) -> list[int]:
    messages = [{"role": "user", "content": text}]
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]


def in_turns(tally: Tally, case: str, turn: int, runs: dict[str, Callable[[], Any]]) -> dict:
    """Each returns its new tokens and its target passes. Gives the tokens of those that ran."""
    tokens, passes = {}, tally.results[f"{case}: target passes"]

    def run(name: str) -> int:
        tokens[name], count = runs[name]()
        passes[name] = passes.get(name, 0) + count
        return len(tokens[name])

    for name in rotated(list(runs), turn):
        tally.time(case, name, functools.partial(run, name))
    return tokens


def answer(generate: Any, prompt: list[int], seed: int = 0, **arguments: Any) -> tuple[list, int]:
    torch.manual_seed(seed)
    ids = torch.tensor([prompt])
    output = generate(
        ids, attention_mask=torch.ones_like(ids), return_dict_in_generate=True, **arguments
    )
    tokens = output.sequences[0, len(prompt) :].tolist()
    return tokens, output.ahsd_stats.target_passes if hasattr(output, "ahsd_stats") else len(tokens)


def schema(options: argparse.Namespace, tally: Tally, pair: Pair, exact: Any) -> None:
    end = pair.tokenizer.eos_token_id
    grammar = functools.partial(
        schema_processor, json.dumps(SCHEMA), pair.model, pair.tokenizer, end
    )
    for turn in range(20):
        parts = (each[turn % len(each)] for each in (WORDINGS, NAMES, JOBS, CITIES))
        wording, name, job, city = parts
        text = wording.format(name=name, job=job, city=city, age=23 + 2 * turn)
        prompt = chat(pair.tokenizer, f"Extract the person's details as JSON.\n\n{text}")
        runs = {
            name: functools.partial(
                answer, generate, prompt, logits_processor=[grammar()], max_new_tokens=96
            )
            for name, generate in (("plain", pair.model.generate), ("exact", exact))
        }
        if len(tokens := in_turns(tally, "schema", turn, runs)) == len(runs):
            if (
                tokens["plain"] != tokens["exact"]
                or json.loads(pair.decode(prompt, tokens["exact"])).keys() != FIELDS.keys()
            ):
                raise SystemExit(f"Answer {turn} is not plain's, or lacks a field.")


def sampling(options: argparse.Namespace, tally: Tally, pair: Pair, exact: Any) -> None:
    if not (profile := options.output.with_suffix(".profile")).exists():
        Profile(measure_costs(pair), 0, 0.75).save(profile)
    folder = {"custom_generate": str(options.baseline), "trust_remote_code": True}
    baseline = functools.partial(pair.model.generate, **folder, **exact.keywords)
    answer(baseline, chat(pair.tokenizer, "Hello"), max_new_tokens=16)
    groups = spec_bench(options.data, pair.tokenizer)
    rows = zip(groups["chat"], groups["math_reasoning"], groups["qa"], strict=False)
    for turn, prompt in enumerate(prompt for row in rows for prompt in row):
        totals = tally.results["sampling"].values()
        if totals and all(sum(each["tokens"]) >= SAMPLED_TOKENS for each in totals):
            return
        runs = {
            name: functools.partial(
                answer, generate, prompt, turn, profile=str(profile), **SAMPLING
            )
            for name, generate in (("baseline", baseline), ("exact", exact))
        }
        in_turns(tally, "sampling", turn, runs)


def prefix(options: argparse.Namespace, tally: Tally, pair: Pair, exact: Any) -> None:
    rows = [json.loads(line) for line in options.data.read_text(encoding="utf-8").splitlines()]
    shots = "Name the topic of the last question in one word.\n"
    for row in rows[:80:10] + rows[1:80:10]:
        shots += f"\nQuestion: {row['turns'][0][:160]}\nTopic: {row['category']}\n"
    shared = pair.tokenizer.encode(shots)[:PREFIX_TOKENS]
    questions = [row["turns"][0] for row in rows if row["category"] == "qa"][:ROWS]
    prompts = [shared + pair.tokenizer.encode(f"\n\nQuestion: {q}\nTopic:") for q in questions]
    lengths = {"max_new_tokens": 8, "min_new_tokens": 8}

    def plain() -> tuple[list[int], int]:
        batches = [left_pad(prompts[at : at + BATCH], 0) for at in range(0, ROWS, BATCH)]
        outputs = [pair.model.generate(i, attention_mask=m, **lengths) for i, m in batches]
        return torch.cat([each[:, -8:] for each in outputs]).view(-1).tolist(), 8 * ROWS

    def bulk() -> tuple[list[int], int]:
        results = hf_ahsd.generate_batch(
            pair.model, prompts, batch_size=BATCH, progress=False, **exact.keywords, **lengths
        )
        read = sum(each.stats.prompt_tokens for each in results)
        tally.results["prefix: prompt tokens"] = {"given": sum(map(len, prompts)), "read": read}
        return [t for each in results for t in each.tokens], sum(
            r.stats.target_passes for r in results
        )

    tokens = in_turns(tally, "prefix", 0, {"plain": plain, "exact": bulk})
    if len(tokens) == 2 and tokens["plain"] != tokens["exact"]:
        raise SystemExit("Exact mode left plain decoding.")


def main() -> None:
    cases = {"schema": schema, "sampling": sampling, "prefix": prefix}
    arguments = parser(__doc__)
    arguments.add_argument("case", choices=cases)
    arguments.add_argument("--baseline", type=Path, help="for sampling: another release's export")
    arguments.set_defaults(model="HuggingFaceTB/SmolLM2-360M-Instruct", dtype="float32")
    options = arguments.parse_args()
    case, pair = vars(options).pop("case"), Pair(*load(options), Setup(model=options.model))
    exact = functools.partial(
        hf_ahsd.generate, pair.model, assistant_model=pair.draft, max_divergence=0
    )
    for generate in (pair.model.generate, exact):
        answer(generate, chat(pair.tokenizer, "Hello"), max_new_tokens=16)
    cases[case](options, tally := Tally(options), pair, exact)
    tally.report()


if __name__ == "__main__":
    main()
