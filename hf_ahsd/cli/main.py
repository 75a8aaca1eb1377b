"""Parses the arguments, runs a subcommand, and turns errors into one clear line."""

import argparse
import importlib
import io
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path

from hf_ahsd.cli.options import build_parser

#: The extra that brings each optional module.
_EXTRAS = {
    **dict.fromkeys(("datasets", "openpyxl", "pandas", "pyarrow", "python_calamine"), "data"),
    **dict.fromkeys(("evaluate", "rouge_score", "sacrebleu", "scipy"), "eval"),
    **dict.fromkeys(("prometheus_client", "starlette", "uvicorn"), "serve"),
    **{name: name for name in ("peft", "xgrammar")},
}
_WRITING_DATA = ("output", "redo", "batch_size", "keep_columns", "n", "logprobs", "num_beams")
_LOADING_A_MODEL = (
    *("revision", "trust_remote_code", "adapter", "dtype", "target_precision", "device"),
)
_READING_DATA = (
    *("prompt_column", "system_column", "template", "limit", "split", "subset", "encoding"),
)


def main(arguments: Sequence[str] | None = None) -> int:
    options = build_parser().parse_args(arguments)
    if data := getattr(options, "data", None):  # one name may be a Hub id, and several are files
        options.data = data[0] if len(data) == 1 else list(map(Path, data))
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # not every terminal can show every character
    warnings.formatwarning = lambda message, *_, **__: f"hf-ahsd: warning: {message}\n"
    try:
        if options.command == "quantize":
            _check_quantize(options)
        if options.command == "doctor" and options.model is None:
            _refuse(options, _LOADING_A_MODEL, "--model")
        if getattr(options, "prefix_cache_dir", "") is None:
            _refuse(options, ["max_prefix_disk"], "--prefix-cache-dir")
        module = _generate_module(options) if options.command == "generate" else options.command
        return _run(module, options)
    except ModuleNotFoundError as error:
        if (extra := _EXTRAS.get(error.name or "")) is None:
            raise
        extra = "eval" if extra == "data" and options.command in ("eval", "calibrate") else extra
        message = f"This needs {error.name}. In the project's folder, run: pip install '.[{extra}]'"
    except (ValueError, OSError) as error:
        message = str(error)
    except KeyboardInterrupt:
        return 130
    print(f"hf-ahsd: error: {' '.join(message.split())}", file=sys.stderr)
    return 2


def _run(module: str, options: argparse.Namespace) -> int:
    # It imports torch, which --help does not need.
    from hf_ahsd.support.cpus import threads_that_fit

    with threads_that_fit():
        return int(importlib.import_module(f"hf_ahsd.cli.{module}").run(options))


def _refuse(options: argparse.Namespace, names: Sequence[str], needed: str) -> None:
    for name in names:
        if (value := getattr(options, name)) is not None and value is not False:
            flag = "-" * min(len(name), 2) + name.replace("_", "-")
            raise ValueError(f"{flag} needs {needed}.")


def _check_quantize(options: argparse.Namespace) -> None:
    if options.precision != "int4":
        _refuse(options, ("data", "seed"), "--precision int4")
    if options.data is None:
        _refuse(options, (*_READING_DATA, "no_chat_template"), "--data")


def _generate_module(options: argparse.Namespace) -> str:
    if (options.prompt is None) == (options.data is None):
        raise ValueError("Give either a prompt or --data.")
    if options.data is None:
        _refuse(options, (*_WRITING_DATA, *_READING_DATA), "--data")
        if options.prompt == "-":
            options.prompt = sys.stdin.read().removesuffix("\n")
        if not options.prompt.strip():
            raise ValueError("The prompt is empty.")
        if options.compare and options.prefix_cache_dir:
            raise ValueError("--compare would be unfair with --prefix-cache-dir. Leave one out.")
        return "answer"
    if options.output is None:
        raise ValueError("--data needs --output.")
    if options.compare:
        raise ValueError("--compare takes one prompt. For a data set, use `hf-ahsd eval`.")
    return "bulk"
