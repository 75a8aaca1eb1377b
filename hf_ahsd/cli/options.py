"""The command's arguments."""

import argparse
import re
from pathlib import Path
from typing import Any

from hf_ahsd import __version__
from hf_ahsd.config import (
    BALANCED,
    DEFAULT_PREFIX_DISK,
    PRECISIONS,
    USUAL_BUDGETS,
    Divergence,
    check_number,
)
from hf_ahsd.evaluation.results.ablations import ABLATIONS

_DTYPES = ("float32", "bfloat16", "float16")


class _Once(argparse.Action):
    """The action of an option with one value, of which argparse would silently keep the last."""

    def __call__(
        self, parser: Any, options: argparse.Namespace, value: Any, flag: str | None = None
    ) -> None:
        if parser.values_given.setdefault(self.dest, value) != value:
            raise argparse.ArgumentError(self, "takes one value, and was given twice")
        setattr(options, self.dest, value)


class _Parser(argparse.ArgumentParser):
    """A parser for one command line, which notes the values that it has been given."""

    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        self.values_given: dict[str, object] = {}
        self.register("action", None, _Once)


def build_parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="hf-ahsd", description="Adaptive Hybrid Speculative Decoding.", allow_abbrev=False
    )
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)

    _add_generate(command("generate", "Answer one prompt, or every prompt of a data set."))
    _add_chat(command("chat", "Talk with a model in the terminal."))
    _add_eval(command("eval", "Measure what AHSD gains and loses against plain greedy decoding."))
    _add_calibrate(command("calibrate", "Find the fastest budget that keeps quality."))
    _add_serve(command("serve", "Answer OpenAI's chat and completion requests over HTTP."))
    _add_quantize(command("quantize", "Save a model in int8 or int4, for a CPU."))
    _add_export(command("export", "Write a custom_generate folder for the Hub, with its card."))
    _add_doctor(command("doctor", "Print what a bug report needs, and how a model would run."))
    return parser


def _add_generate(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("prompt", nargs="?", help="the prompt, or - for standard input, unless --data is given")
    _add_models(parser)
    _add_budget(parser)
    add("--compare", action="store_true", help="also run plain decoding and exact mode")
    data = _add_data(parser)
    data.add_argument("--output", type=Path, help="a .jsonl, .jsonl.gz or .parquet file")
    _add_redo(data)
    data.add_argument("--batch-size", type=_count, help="rows in flight (default 8)")
    data.add_argument(
        "--keep-columns", type=_names, action="extend", help="to copy, such as id,label"
    )
    data.add_argument(
        "-n", "--num-return-sequences", dest="n", type=_count, help="samples a prompt"
    )
    data.add_argument("--logprobs", action="store_true", help="the target's, for each new token")
    data.add_argument("--num-beams", type=_count, help="have transformers run a beam search")


def _add_chat(parser: argparse.ArgumentParser) -> None:
    _add_models(parser, most_new_tokens=2048, command="chat")
    _add_budget(parser)
    add = parser.add_argument
    add("--show-draft", action="store_true", help="colour the tokens that were guessed")
    add("--show-speed", action="store_true", help="after each answer")


def _add_redo(parser: Any) -> None:
    summary = "answer every row again if the output has other settings, and set the old ones aside"
    parser.add_argument("--redo", action="store_true", help=summary)


def _add_budget(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--max-divergence",
        type=_divergence,
        help="`balanced`, or the share of tokens that may differ from the target's (default 0)",
    )
    add("--profile", type=Path, help="a file from `hf-ahsd calibrate`")
    add("--compile", action="store_true", help="compile the passes, as CUDA graphs on a GPU")
    add("--json-schema", type=Path, help="a file; every answer follows this schema")
    add(
        "--prefix-cache-dir",
        type=Path,
        metavar="DIR",
        help="keep what has been read there, so that no later run reads it again",
    )
    add("--max-prefix-disk", help=f"the most that it may hold (default {DEFAULT_PREFIX_DISK})")


def _add_eval(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    _add_models(parser)
    _add_measurement(parser, f"{','.join(map(str, USUAL_BUDGETS))}, or a stored run's own")
    add("--output", type=Path, required=True, help="the folder to write or resume")
    _add_redo(parser)
    add(
        "--compare",
        type=_names,
        action="extend",
        help="any of: assisted, lookup and ensemble, which are transformers' own methods; draft, "
        "for the draft alone; packed, int8, int4 and widened, which give plain decoding our "
        "kernels too; and the ablations: "
        + "; ".join(f"{name} {each.meaning}" for name, each in ABLATIONS.items()),
    )
    add("--profile", type=Path, help="take pass costs from this profile")
    add("--recount-dtype", choices=_DTYPES, help="judge with a second copy")
    add(
        "--max-quality-loss",
        type=_share,
        help="exit with 1 if perplexity or a task score is worse than plain's by this share",
    )
    add("--strict", action="store_true", help="hold the whole interval to that limit")


def _add_calibrate(parser: argparse.ArgumentParser) -> None:
    _add_models(parser, command="calibrate")
    budgets = [0, 0.02, 0.1, BALANCED]
    _add_measurement(parser, ",".join(map(str, budgets)))
    parser.set_defaults(max_divergence=budgets)
    parser.add_argument("--output", type=Path, required=True, help="the profile to write")
    parser.add_argument(
        "--max-quality-loss",
        type=_share,
        default=0.01,
        help="the share by which perplexity and task scores may worsen (default %(default)s)",
    )


def _add_serve(parser: argparse.ArgumentParser) -> None:
    _add_models(parser, most_new_tokens=2048, command="serve")
    _add_budget(parser)
    add = parser.add_argument_group("server").add_argument
    add("--host", default="127.0.0.1", help="default %(default)s, which only this machine reaches")
    add("--port", type=_port, default=8000, help="default %(default)s; 0 picks a free one")
    add(
        "--api-key",
        action="append",
        help="that clients must send; repeat it to give each its own (default: $HF_AHSD_API_KEY)",
    )
    add("--no-api-key", action="store_true", help="let anybody in who can reach --host")
    add(
        "--allow-origin",
        type=_origin,
        action="append",
        help="of a web page that may call, such as http://localhost:3000; may be repeated",
    )
    add("--served-name", help="the model's name in requests (default: as given to --model)")
    add("--batch-size", type=_count, default=8, help="answers at a time (default %(default)s)")
    add("--max-kv-memory", help="for all keys and values, such as 4GB (default: by what is free)")
    add(
        "--grace-seconds",
        type=_count,
        default=20,
        help="that answers get to end after SIGTERM (default %(default)s)",
    )
    add("--max-queue", type=_count, default=64, help="answers that may wait (default %(default)s)")
    add("--prefix-cache", default="1GB", help="memory for earlier texts (default %(default)s)")


def _add_quantize(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--model", required=True, help="a Hub id, a folder or a GGUF file")
    add("--output", type=Path, required=True, metavar="DIR", help="a new or empty folder")
    add(
        "--precision",
        "--target-precision",
        choices=PRECISIONS,
        default="int8",
        help="int4 is smaller, faster and lossier, and takes minutes (default %(default)s)",
    )
    add("--adapter", help="a PEFT adapter to merge in: a Hub id or a folder")
    add("--seed", type=int, help="of the text to which int4 is fitted (default 0)")
    add("--revision", help="the model's branch, tag or commit on the Hub")
    add("--trust-remote-code", action="store_true", help="run the model's own code")
    data = _add_data(parser)
    data.description = "Prompts like yours, to fit int4 to. By default the model writes its own."
    data.add_argument("--no-chat-template", action="store_true", help="take them as raw text")


def _add_export(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, metavar="DIR", help="the folder to write or update")
    parser.add_argument("--results", type=Path, help="a results.json from `hf-ahsd eval`")
    parser.add_argument("--repo-id", help="for the card's example (default: the folder's name)")
    parser.add_argument(
        "--max-divergence",
        type=_divergence,
        default=0,
        help="a budget that --results measured, for the card's example to pass (default 0: exact)",
    )


def _add_doctor(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--model", help="to load and check: a Hub id, a folder or a GGUF file")
    add("--revision", help="its branch, tag or commit on the Hub")
    add("--trust-remote-code", action="store_true", help="run the model's own code")
    add("--adapter", help="a PEFT adapter for it: a Hub id or a folder")
    add("--dtype", choices=["auto", *_DTYPES])
    add("--target-precision", choices=PRECISIONS)
    add("--device", help="such as cpu or cuda:1 (default: an accelerator if any)")


def _add_measurement(parser: argparse.ArgumentParser, usual_budgets: str) -> None:
    add = parser.add_argument
    add(
        "--max-divergence",
        type=lambda text: [_divergence(each) for each in text.split(",")],
        help=f"the budgets to try (default {usual_budgets})",
    )
    add("--batch-size", type=_count, help="default 1")
    add(
        "--metric",
        type=_names,
        action="extend",
        help="accuracy, exact_match, label, rouge, chrf, or any of evaluate's",
    )
    add("--parses", type=_names, action="extend", help="count outputs that parse as json or python")
    data = _add_data(parser)
    data.add_argument("--suite", help="gsm8k, summarization, translation or spec-bench")
    data.add_argument("--reference-column", help="the expected answers")
    data.add_argument("--per-category", type=_count, help="read only the first rows of each")


def _add_models(
    parser: argparse.ArgumentParser, most_new_tokens: int = 256, command: str = ""
) -> None:
    add = parser.add_argument
    target = "the target: a Hub id, a folder or a GGUF file"
    if command == "chat":
        add("model", help=target)
    else:
        add("--model", required=True, help=target)
    draft = (
        "`auto`, which may download one; a smaller model; a published head; `mtp` for Qwen3.5's "
        "own; `self` for an int8 copy; or `none` for lookup alone"
    )
    if command == "calibrate":
        several = f"{draft}. Several, or all of `auto`'s, are raced, and the best is calibrated"
        add("--draft", required=True, nargs="+", action="extend", help=several)
    else:
        usual = "auto" if command == "chat" else "none"
        add("--draft", help=f"{draft} (default: a profile's winner, or else {usual})")
    add("--revision", help="the target's branch, tag or commit on the Hub")
    add("--trust-remote-code", action="store_true", help="run the models' own code")
    add("--tokenizer", help="a Hub id or a folder (default: the target's)")
    adapter = "a PEFT adapter for the target: a Hub id or a folder"
    if command == "serve":
        named = "As NAME=FOLDER it is served beside the model under that name, and may be repeated"
        add("--adapter", action="append", help=f"{adapter}. {named}")
    else:
        add("--adapter", help=adapter)
    add("--dtype", default="auto", choices=["auto", *_DTYPES])
    add("--target-precision", choices=PRECISIONS, help="on a CPU: much faster, with some loss")
    add("--device", help="such as cpu or cuda:1 (default: an accelerator if any)")
    _add_decoding(parser, most_new_tokens)
    add(
        "--max-regret",
        type=_not_negative,
        help="nats a token that may be lost (default: 0.15 times a budget that is a number)",
    )


def _add_decoding(parser: argparse.ArgumentParser, most_new_tokens: int) -> None:
    add = parser.add_argument_group("prompts and decoding").add_argument
    add("--no-chat-template", action="store_true", help="take prompts as raw text")
    add("--system", help="a system prompt")
    add("--tools", help="for the chat template: a JSON array, or a file with one")
    add("--chat-template-kwargs", help="its other variables: a JSON object, or a file with one")
    add("--max-new-tokens", type=_count, default=most_new_tokens, help="default %(default)s")
    add("--stop", action="append", help="end an answer at this text; may be repeated")
    add("--temperature", type=_not_negative, help="sample (default 0: greedy)")
    add("--top-p", type=_share, help="with --temperature")
    add("--top-k", type=int, help="with --temperature; 0 keeps every token")
    add("--min-p", type=_share, help="with --temperature")
    add("--seed", type=int, help="with --temperature (default 0)")
    add("--repetition-penalty", type=_not_negative, help="above 1, it discourages repeats")


def _add_data(parser: argparse.ArgumentParser) -> Any:
    group = parser.add_argument_group("data set")
    group.add_argument(
        "--data",
        nargs="+",
        action="extend",
        help="a Hub id, a folder, or JSON(L), CSV, Excel, Parquet or text files; or their pattern",
    )
    group.add_argument("--prompt-column", help="default: prompt, question, messages, text, ...")
    group.add_argument("--system-column", help="default: system or system_prompt; '' for none")
    group.add_argument("--template", help="the prompt from any columns: '{title}: {body}'")
    group.add_argument("--limit", type=_count, help="read only the first rows")
    group.add_argument("--split", help="such as test[:100]; or a workbook's sheet, or a JSON key")
    group.add_argument("--subset", help="of a Hub data set")
    group.add_argument("--encoding", help="of a text file (default: UTF-8, or its byte order mark)")
    return group


def _names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",")]


def _share(text: str) -> float:
    try:
        check_number("the value", value := float(text), most=1)
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"must be a number from 0 to 1, not {text!r}") from error
    return value


def _divergence(text: str) -> Divergence:
    return BALANCED if text.strip() == BALANCED else _share(text)


def _not_negative(text: str) -> float:
    try:
        check_number("the value", value := float(text))
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"must be a number of 0 or more, not {text!r}") from error
    return value


def _origin(text: str) -> str:
    """An origin as a browser writes it."""
    origin = text.lower().removesuffix("/")
    if not re.fullmatch(r"\*|[a-z][\w+.-]*://[^/\s*]+", origin):
        raise argparse.ArgumentTypeError(f"must be like https://example.com:3000, not {text!r}")
    return origin


def _port(text: str) -> int:
    if not text.isdecimal() or int(text) >= 2**16:
        raise argparse.ArgumentTypeError(f"must be a number from 0 to 65535, not {text!r}")
    return int(text)


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number of 1 or more, not {text!r}")
    return int(text)
