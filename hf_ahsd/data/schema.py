"""Holds answers to a JSON schema from a file."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import xgrammar
from xgrammar.contrib.hf import LogitsProcessor

from hf_ahsd.introspect.traits import read_traits
from hf_ahsd.tokens import as_token_set


def read_schema(path: Path) -> str:
    """The schema as compact JSON. Raises ValueError if xgrammar cannot follow it."""
    try:
        schema = json.loads(path.read_bytes())
        if not isinstance(schema, dict):
            raise ValueError("it does not hold a JSON object")
        xgrammar.Grammar.from_json_schema(schema)
    except (ValueError, RuntimeError) as error:
        raise ValueError(f"{path} is no usable JSON schema: {error}".strip()) from error
    return json.dumps(schema)


def schema_processors(schema: str, model: Any, tokenizer: Any) -> Callable[[], list[Any]]:
    """Makes the logits processors for one call."""
    vocabulary = xgrammar.TokenizerInfo.from_huggingface(
        tokenizer,
        vocab_size=read_traits(model).vocabulary,
        stop_token_ids=sorted(as_token_set(model.generation_config.eos_token_id)) or None,
    )
    # With fixed whitespace more text is forced, and a model cannot lose itself in blanks.
    grammar = xgrammar.GrammarCompiler(vocabulary).compile_json_schema(schema, any_whitespace=False)
    return lambda: [LogitsProcessor(grammar)]
