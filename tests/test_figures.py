"""Each figure in the manual is what eval/results gives, to the digits that it shows."""

import json
import re
from pathlib import Path
from statistics import fmean, median

import numpy as np
import pytest
from scipy.stats import ttest_rel

from eval.runtimes.contenders import tokens_written
from hf_ahsd.evaluation.results.intervals import paired_interval
from hf_ahsd.evaluation.summary import compare_task

ROOT = Path(__file__).parent.parent
PAGES = "README.md", "docs/performance.md", "docs/quality.md"
#: Code, the targets of links, and numbers that name a setting or a version.
NO_FIGURES = re.compile(
    r"```.*?```|`.*?`|\]\(.*?\)|\d+\.\d+\.\d+|95%"
    r"|(Python|Apache|GenAI|Granite|temperature|sampling at|budget of) [\d.]+",
    re.DOTALL,
)
#: A decimal, a share, an amount with its unit, or a whole number alone in its cell.
FIGURE = re.compile(
    r"(?<![\w.,-])[+-]?(?:\d+\.\d+(?![\dB-])%?|\d+%|[\d,]+(?= Mi?B| minutes)|(?<=\| )\d+(?= \|))"
)
SECTIONS = {}


def section(page, title):
    """Registers a generator of the section's figures, in the order in which they stand."""
    return lambda figures: SECTIONS.setdefault((page, title), figures)


def results(part):
    return json.loads((ROOT / f"eval/results/{part}.json").read_text())["results"]


def race(part):
    """The tokens and the seconds of each contender, over the prompts of a part of `peers`."""
    cases = [case for name, case in results(part).items() if name.endswith(" 1")]
    return {
        name: {
            "tokens": [tokens_written(case[name]) for case in cases],
            "seconds": [case[name]["seconds"] for case in cases],
            "stats": [case[name].get("stats") for case in cases],
        }
        for name in cases[0]
    }


def rate(runs):
    return sum(runs["tokens"]) / sum(runs["seconds"])


def per_token(runs, key):
    return sum(runs[key]) / sum(runs["tokens"])


def ratio(runs, baseline):
    """With its interval, unless it is the baseline itself."""
    yield rate(runs) / rate(baseline)
    if runs is not baseline:
        columns = [each[key] for each in (runs, baseline) for key in ("tokens", "seconds")]
        yield from paired_interval(lambda a, b, c, d: (a / b) / (c / d), columns)


def at_its_best(contenders, name):
    return max(contenders[name], contenders.get(f"{name}-draft", contenders[name]), key=rate)


def speed_table(part, names):
    contenders = race(part)
    rows = [at_its_best(contenders, name) for name in names.split()]
    for runs in rows:
        yield rate(runs)
        yield from ratio(runs, rows[0])


def loss(part, weights, key):
    cases = [case[weights] for case in results(part).values()]
    return sum(case[key] for case in cases) / sum(case["tokens"] for case in cases)


def paired_scores(runs, baseline):
    ours = dict(zip(runs["example"], runs["score"], strict=True))
    pairs = zip(baseline["example"], baseline["score"], strict=True)
    return [(ours[example], score) for example, score in pairs]


def score(runs, baseline, scale):
    """The score, and the interval of its difference from the baseline's."""
    entries = [
        {"index": at, "outputs": {"ours": {"scores": {"s": a}}, "plain": {"scores": {"s": b}}}}
        for at, (a, b) in enumerate(paired_scores(runs, baseline))
    ]
    figure = compare_task("s", "ours", entries)
    return [scale * each for each in (figure["value"], *figure["interval"])]


@section("README.md", "hf_ahsd")
def headline():
    stock, gguf = race("transformers"), race("peers-gguf")
    yield from (rate(stock[name]) / rate(stock["plain"]) for name in ("exact", "exact:int8"))
    yield rate(gguf["auto:gguf"]) / rate(at_its_best(gguf, "ik-Q4_K_M"))
    chat = results("budgets")["chat"]
    yield rate(chat["balanced"]) / rate(chat["exact"])
    yield per_token(chat["balanced"], "diverged")


@section("README.md", "Speed")
def speed_in_short():
    peers = race("peers")
    for name in ("exact:int8", "ik-Q4_K_M", "llama-Q4_K_M", "openvino"):
        yield rate(at_its_best(peers, name))
    yield from (loss("loss", name, "diverged") for name in ("int8 on avx2", "int4", "model-Q4_K_M"))


@section("docs/performance.md", "Beside other runtimes")
def peers():
    names = "exact:int8 exact:int4 ik-Q4_K_M ik-Q8_0 llama-Q4_K_M exact openvino llama-Q8_0"
    yield from speed_table("peers", names)
    int8 = race("peers")["exact:int8"]
    yield sum(int8["tokens"]) / sum(each["target_passes"] for each in int8["stats"])
    for phase in ("prefill_seconds", "draft_seconds", "verify_seconds"):
        yield sum(each[phase] for each in int8["stats"]) / sum(int8["seconds"])
    yield from speed_table("peers-3b", "auto:gguf no-draft:gguf ik-Q4_K_M llama-Q4_K_M")
    names = "auto:gguf auto:int4 auto:int8 ik-Q4_K_M ik-Q8_0 llama-Q4_K_M llama-Q8_0"
    yield from speed_table("peers-experts", names)


@section("docs/performance.md", "A GGUF file")
def gguf():
    yield from speed_table("peers-gguf", "auto:gguf no-draft:gguf no-draft:int4 ik-Q4_K_M")
    file, gpt_oss = results("loading").values()
    yield from (file[key] for key in ("seconds", "first run, seconds", "peak against file"))
    yield gpt_oss["peak against file"]


@section("docs/performance.md", "Beside transformers")
def transformers():
    names = "plain plain:fp32 assisted:fp32 plain:packed exact plain:int8 no-draft:int8 exact:int8"
    yield from speed_table("transformers", names)
    rollouts = results("rollouts")["rollouts"]
    yield from ratio(rollouts["hf_ahsd"], rollouts["stock"])


@section("docs/performance.md", "Choosing the draft")
def auto():
    for name in ("reference", "Chinese", "sampling at 1.2", "3B, Chinese", "3B, sampling at 1.2"):
        case = results("auto")[name]
        yield from ratio(case["auto"], case.get("draft", case["None"]))


@section("docs/performance.md", "A long prompt")
def long_prompt():
    for case in ("a summary", "a letter"):
        means = {
            name: {key: fmean(run[key] for run in runs) for key in runs[0]}
            for name, runs in results("long-prompts")[case].items()
        }
        rows = [means.pop("hf_ahsd"), means.pop("hf_ahsd, no draft")]
        if means:
            rows.append(min(means.values(), key=lambda each: each["prefill"] + each["decoding"]))
        for row in rows:
            yield from (row["prefill"], row["decoding"], row["prefill"] + row["decoding"])
    yield max(run["added MiB"] for run in results("long-prompts")["a letter"]["hf_ahsd"])
    for process in ("second process", "first process"):
        yield results("disk-cache")["4000 tokens"][process]["seconds to the first token"]
    prefill, machine = results("prefill")["prefill"], results("prefill")["machine"]
    yield rate(prefill["target"])
    yield sum(machine["draft's seconds"]) / sum(prefill["target"]["seconds"])


@section("docs/performance.md", "The server")
def server():
    for name in ("hf-ahsd serve", "ik_llama", "llama_cpp"):
        runs = results("serving")["clients"][name]
        yield from (rate(runs), median(runs["first token"]))
    adapters, beside = results("adapters")["clients"], results("neighbours")["beside"]
    yield from ratio(adapters["an adapter each"], adapters["one adapter"])
    for name in ("slow masks", "two slow compiles"):
        yield rate(beside[name]) / rate(beside["a plain request"])
    resident = results("soak")["soak"]["MiB after each 250"]
    yield from (min(resident), max(resident))


@section("docs/performance.md", "Editing a file")
def prediction():
    rewrite = results("prediction")["rewrite"]
    for name in ("draft and lookup", "draft, lookup and prediction"):
        yield rate(rewrite[name])
    yield from (rate(rewrite[name]) for name in ("no draft, no lookup", "prediction"))


@section("docs/performance.md", "Counts and random weights")
def counts():
    yield from (each["tokens a pass"] for each in results("recycling").values())
    head = results("block-head")["common tokens"]
    yield from (head["step against pass"], head["added to prefill"])
    decoding = results("hybrid")["decoding"]
    yield from ratio(decoding["hybrid"], decoding["dense"])


@section("docs/performance.md", "Quantizing")
def quantizing():
    run = results("int4-quantizing")["int4"]
    return run["seconds"] / 60, run["peak MiB"]


@section("docs/performance.md", "More cores")
def cores():
    runs = results("cores")["cores"]
    for name in ("16 threads", "16 threads, not fitted"):
        yield from ratio(runs[name], runs["a thread for each core"])


SCALES = {"gsm8k": 100, "translation": 1, "summarization": 100}


@section("docs/quality.md", "Task scores")
def task_scores():
    tasks = results("quality")
    yield from (scale * fmean(tasks[task]["0"]["score"]) for task, scale in SCALES.items())
    for budget in ("balanced", "1"):
        for task, scale in SCALES.items():
            yield from score(tasks[task][budget], tasks[task]["0"], scale)
    for task in SCALES:
        pairs = paired_scores(tasks[task]["balanced"], tasks[task]["0"])
        yield ttest_rel(*zip(*pairs, strict=True), alternative="less").pvalue


@section("docs/quality.md", "Chat")
def chat():
    modes = results("budgets")["chat"]
    for names in (("exact", "0.1", "balanced", "1"), ("sampled, exact", "sampled, balanced")):
        baseline = modes[names[0]]
        for runs in map(modes.get, names):
            yield from ratio(runs, baseline)
            yield 1 / per_token(runs, "target_passes")
            yield from (per_token(runs, "diverged"), per_token(runs, "logprob"))
            if runs is not baseline:
                columns = [np.array(x[k]) for x in (runs, baseline) for k in ("logprob", "tokens")]
                yield from paired_interval(lambda a, b, c, d: a / b - c / d, columns)
            yield per_token(runs, "repeats")
    yield from ratio(modes["sampled, top_p 0.95"], modes["exact"])


@section("docs/quality.md", "Quantized weights")
def quantized_weights():
    for part in ("loss", "loss-3b", "loss-experts"):
        for weights in results(part)["prompt 1"]:
            yield from (loss(part, weights, key) for key in ("KL", "diverged", "regret"))
    yield results("loss-gguf")["for each token"]["KL"]
    plain = results("quality-plain")["gsm8k"]["plain"]
    yield fmean(plain["score"])
    for part in ("quality", "int4-quality"):
        share, low, high = score(results(part)["gsm8k"]["0"], plain, 1)
        yield from (share, 100 * low, 100 * high)


def shown_figures():
    found = {}
    for page in PAGES:
        text = NO_FIGURES.sub("", (ROOT / page).read_text(encoding="utf-8"))
        for part in re.split(r"^#+ ", text, flags=re.MULTILINE)[1:]:
            title, _, body = part.partition("\n")
            found[page, title] = FIGURE.findall(body)
    return found


def written_like(shown, value):
    digits = len(shown.rstrip("%").partition(".")[2])
    return round(value * (100 if shown.endswith("%") else 1), digits)


@pytest.mark.parametrize("where", SECTIONS, ids=": ".join)
def test_a_sections_figures_are_those_that_were_measured(where):
    shown = shown_figures()[where]
    measured = [written_like(*pair) for pair in zip(shown, SECTIONS[where](), strict=True)]
    assert [float(each.rstrip("%").replace(",", "")) for each in shown] == measured


def test_no_other_section_has_a_figure():
    others = {where: x for where, x in shown_figures().items() if x and where not in SECTIONS}
    assert others == {}
