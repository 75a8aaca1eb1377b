"""Turns the options that subcommands share into the library's arguments."""

import argparse
from collections.abc import Callable
from typing import Any

from hf_ahsd.data.pair import Pair
from hf_ahsd.profile import Profile


def load_pair(options: argparse.Namespace, device: str | None = None) -> Pair:
    place = options.device or device
    return Pair.load(
        options.model,
        options.draft,
        options.dtype,
        place,
        not options.no_chat_template,
        options.target_precision,
    )


def decoding_arguments(options: argparse.Namespace) -> dict[str, Any]:
    """What plain `generate` takes too."""
    arguments = {"max_new_tokens": options.max_new_tokens, "do_sample": bool(options.temperature)}
    given = {name: getattr(options, name) for name in ("temperature", "top_p")}
    return arguments | {name: value for name, value in given.items() if value is not None}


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
    if options.json_schema is None:
        return None
    from hf_ahsd.data.schema import read_schema  # xgrammar is optional

    return read_schema(options.json_schema)


def new_processors(schema: str | None, pair: Pair) -> Callable[[], list[Any]] | None:
    if schema is None:
        return None
    from hf_ahsd.data.schema import schema_processors

    return schema_processors(schema, pair.model, pair.tokenizer)
