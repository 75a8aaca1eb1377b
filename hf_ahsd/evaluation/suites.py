"""Named tasks: where their data is, how they are asked, and how they are scored."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path

from hf_ahsd.io.data.examples import Example
from hf_ahsd.io.data.reader import Source, read_examples

_SPEC_BENCH_URL = (
    "https://raw.githubusercontent.com/hemingkx/Spec-Bench/main/data/spec_bench/question.jsonl"
)
_SPEC_BENCH_GROUPS = ("translation", "summarization", "qa", "math_reasoning", "rag")


@dataclass(frozen=True)
class Suite:
    source: Source
    instruction: str = ""
    metrics: tuple[str, ...] = ()

    def asked(self, text: str) -> str:
        return self.instruction + text.removeprefix(self.instruction)


SUITES = {
    "gsm8k": Suite(Source("openai/gsm8k", "question", "answer", subset="main"), "", ("accuracy",)),
    "summarization": Suite(
        Source("abisee/cnn_dailymail", "article", "highlights", subset="3.0.0"),
        "Summarize: ",
        ("rouge",),
    ),
    "translation": Suite(
        Source("wmt/wmt14", "translation.de", "translation.en", subset="de-en"),
        "Translate German to English: ",
        ("chrf",),
    ),
    "spec-bench": Suite(Source(_SPEC_BENCH_URL, "turns")),
}


def read_suite(name: str, given: Source) -> list[Example]:
    """The suite's examples, from its public source unless `given` names other data."""
    suite = SUITES[name]
    defaults = suite.source
    if given.data is not None and not (isinstance(given.data, str) and given.data == defaults.data):
        defaults = dataclasses.replace(defaults, subset=None)
        if name in _SPEC_BENCH_GROUPS and _is_spec_bench(given):
            defaults = Source(given.data, "turns", "reference", category=name)
    overrides = {key: value for key, value in vars(given).items() if value is not None}
    if given.template is not None:
        defaults = dataclasses.replace(defaults, prompt_column=None)
    examples = read_examples(dataclasses.replace(defaults, **overrides))
    for example in examples:
        if isinstance(example.prompt, str):
            example.prompt = suite.asked(example.prompt)
        else:
            example.prompt[-1]["content"] = suite.asked(example.prompt[-1]["content"])
        if name == "spec-bench" and example.category not in _SPEC_BENCH_GROUPS:
            example.category = "chat"  # MT-Bench's eight categories
    return examples


def _is_spec_bench(source: Source) -> bool:
    """Spec-Bench's file holds a summarization set and a translation set too."""
    if not (source.files() or (isinstance(source.data, str) and Path(source.data).is_file())):
        return False
    try:
        read_examples(Source(source.data, "turns", limit=1, encoding=source.encoding))
    except ValueError:
        return False
    return True
