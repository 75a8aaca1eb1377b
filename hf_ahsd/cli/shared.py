"""Turns the options that subcommands share into the library's arguments."""

import argparse
import contextlib
import json
import re
from collections.abc import Iterator

from transformers import PreTrainedModel

from hf_ahsd.config import IMPLIED_BUDGET, NO_DRAFT, Divergence, bytes_of
from hf_ahsd.executor.profile import Profile
from hf_ahsd.frontend.routes.enable import enable
from hf_ahsd.frontend.schema.grammar import schema_text
from hf_ahsd.support.aliases import Keywords

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """A model's or a file's text must not be able to drive the terminal."""
    return _CONTROL_CHARACTERS.sub("\ufffd", text)


def ahsd_arguments(options: argparse.Namespace) -> Keywords:
    profile = options.profile and Profile.load(options.profile)
    if profile and options.draft == NO_DRAFT:
        profile = profile.without_winner()
    return {
        "max_divergence": options.max_divergence,
        "max_regret": options.max_regret,
        "profile": profile,
        **({"compile": True} if options.compile else {}),
    }


def disk_cache_arguments(options: argparse.Namespace) -> Keywords:
    """Those of `enable`."""
    if options.max_prefix_disk is not None:
        bytes_of("--max-prefix-disk", options.max_prefix_disk)
    return {name: getattr(options, name) for name in ("prefix_cache_dir", "max_prefix_disk")}


@contextlib.contextmanager
def disk_cache(options: argparse.Namespace, model: PreTrainedModel) -> Iterator[None]:
    """For a command that passes all its other settings with each call."""
    if options.prefix_cache_dir is None:
        yield
        return
    with enable(model, **disk_cache_arguments(options)) as handle:
        handle.shared.freeze()
        yield


def budget_asked(options: argparse.Namespace) -> Divergence | None:
    """The budget that the options ask for, or None if none of them bears on it."""
    if options.max_divergence is not None:
        return options.max_divergence
    if options.profile is not None:
        return Profile.load(options.profile).max_divergence
    return None if options.max_regret is None else IMPLIED_BUDGET


def given_options(options: argparse.Namespace, *leaving_out: str) -> Keywords:
    skipped = ("command", *leaving_out)
    return {k: v for k, v in vars(options).items() if v is not None and k not in skipped}


def read_json_schema(options: argparse.Namespace) -> str | None:
    if options.json_schema is None:
        return None
    try:
        return schema_text(json.loads(options.json_schema.read_bytes()))
    except ValueError as error:
        raise ValueError(f"{options.json_schema} is no usable JSON schema: {error}") from error
