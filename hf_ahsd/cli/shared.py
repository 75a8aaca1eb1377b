"""Turns the options that subcommands share into the library's arguments."""

import argparse
import importlib
import random
import re
from collections.abc import Callable
from typing import Any

from hf_ahsd.data.pair import Pair
from hf_ahsd.profile import Profile

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """A model's or a file's text must not be able to drive the terminal."""
    return _CONTROL_CHARACTERS.sub("\ufffd", text)


def spread_seed(seed: int | None) -> int:
    """Rows count up from it, and a CPU's generator keeps only 32 bits, so like seeds must part."""
    return random.Random(str(seed)).getrandbits(62) if seed else 0


def ahsd_arguments(options: argparse.Namespace) -> dict[str, Any]:
    profile = options.profile and Profile.load(options.profile)
    return {
        "max_divergence": options.max_divergence,
        "max_regret": options.max_regret,
        "profile": profile,
    }


def given_options(options: argparse.Namespace, *leaving_out: str) -> dict[str, Any]:
    skipped = ("command", *leaving_out)
    return {k: v for k, v in vars(options).items() if v is not None and k not in skipped}


def read_json_schema(options: argparse.Namespace) -> str | None:
    return options.json_schema and _schemas().read_schema(options.json_schema)


def new_processors(schema: str | None, pair: Pair) -> Callable[[], list[Any]] | None:
    return _schemas().schema_processors(schema, pair.model, pair.tokenizer) if schema else None


def _schemas() -> Any:
    return importlib.import_module("hf_ahsd.data.schema")  # it needs xgrammar, which is optional
