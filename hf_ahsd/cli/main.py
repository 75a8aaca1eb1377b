"""Parses the arguments, runs a subcommand, and turns errors into one clear line."""

import argparse
import importlib
import io
import sys
import warnings
from collections.abc import Sequence

from hf_ahsd.cli.options import build_parser

#: The extra that brings each optional module.
_EXTRAS = {
    **dict.fromkeys(("datasets", "openpyxl", "pandas", "python_calamine", "xxhash"), "data"),
    **dict.fromkeys(("evaluate", "rouge_score", "sacrebleu"), "eval"),
    **dict.fromkeys(("prometheus_client", "pydantic", "starlette", "uvicorn"), "serve"),
    **{name: name for name in ("peft", "xgrammar")},
}
_ONLY_WITH_DATA = (
    *("output", "batch_size", "prompt_column", "template", "keep_columns", "n"),
    *("limit", "split", "subset", "encoding", "system_column"),
)


def main(arguments: Sequence[str] | None = None) -> int:
    options = build_parser().parse_args(arguments)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # not every terminal can show every character
    warnings.formatwarning = lambda message, *_, **__: f"hf-ahsd: warning: {message}\n"
    try:
        module = _generate_module(options) if options.command == "generate" else options.command
        return int(importlib.import_module(f"hf_ahsd.cli.{module}").run(options))
    except ModuleNotFoundError as error:
        if (extra := _EXTRAS.get(error.name or "")) is None:
            raise
        extra = "eval" if extra == "data" and options.command != "generate" else extra
        message = f"This needs {error.name}. In the project's folder, run: pip install '.[{extra}]'"
    except (ValueError, OSError) as error:
        message = str(error)
    except KeyboardInterrupt:
        return 130
    print(f"hf-ahsd: error: {' '.join(message.split())}", file=sys.stderr)
    return 2


def _generate_module(options: argparse.Namespace) -> str:
    def refuse(names: Sequence[str], needed: str) -> None:
        for name in names:
            if getattr(options, name) is not None:
                flag = "-" * min(len(name), 2) + name.replace("_", "-")
                raise ValueError(f"{flag} needs {needed}.")

    if (options.prompt is None) == (options.data is None):
        raise ValueError("Give either a prompt or --data.")
    if options.data is None:
        refuse(_ONLY_WITH_DATA, "--data")
        if not options.prompt.strip():
            raise ValueError("The prompt is empty.")
        return "answer"
    if options.output is None:
        raise ValueError("--data needs --output.")
    if options.compare:
        raise ValueError("--compare takes one prompt. For a data set, use `hf-ahsd eval`.")
    return "bulk"
