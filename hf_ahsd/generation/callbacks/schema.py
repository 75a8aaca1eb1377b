"""Holds answers to a JSON schema, with xgrammar. That is optional, so it is imported on demand."""

import importlib
import json
import weakref
from typing import Any

from hf_ahsd.generation.callbacks.schema_check import check_schema, check_size
from hf_ahsd.introspect.traits import read_traits
from hf_ahsd.support.tokens import as_token_set

_COMPILED_BYTES = 2**26  # of recent grammars, for each tokenizer

_compilers: weakref.WeakKeyDictionary[Any, tuple[object, Any]] = weakref.WeakKeyDictionary()


def schema_text(schema: Any, limits_size: bool = False) -> str:
    """From a dict, JSON text or a pydantic model. Raises ValueError if it cannot be followed."""
    if hasattr(schema, "model_json_schema"):
        schema = schema.model_json_schema()
    try:
        if not isinstance(
            schema := json.loads(schema) if isinstance(schema, str) else schema, dict
        ):
            raise ValueError("it is not a JSON object")
        check_schema(schema)
        if limits_size:
            check_size(schema)
        _xgrammar().Grammar.from_json_schema(text := json.dumps(schema))
    except (ValueError, TypeError, AttributeError, RuntimeError) as error:
        raise ValueError(f"json_schema cannot be used: {error}".strip()) from error
    return text


def schema_processor(schema: str, model: Any, tokenizer: Any, end_tokens: Any) -> Any:
    """A logits processor for one call."""
    compiler = grammar_compiler(model, tokenizer, end_tokens)
    # With fixed whitespace more text is forced, and a model cannot lose itself in blanks.
    return grammar_processor(compiler.compile_json_schema(schema, any_whitespace=False))


def grammar_processor(grammar: Any) -> Any:
    return _xgrammar("xgrammar.contrib.hf").LogitsProcessor(grammar)


def grammar_compiler(model: Any, tokenizer: Any, end_tokens: Any) -> Any:
    if tokenizer is None:
        raise ValueError("json_schema needs `tokenizer=`, in the call or in hf_ahsd.enable.")
    if not (stops := sorted(as_token_set(end_tokens))):
        raise ValueError("json_schema needs an `eos_token_id`, with which the answer can end.")
    xgrammar, size = _xgrammar(), read_traits(model).vocabulary
    if _compilers.get(tokenizer, (None,))[0] != (key := (len(tokenizer), size, stops)):
        info = xgrammar.TokenizerInfo.from_huggingface(
            tokenizer, vocab_size=size, stop_token_ids=stops
        )
        _compilers[tokenizer] = (
            key,
            xgrammar.GrammarCompiler(info, cache_limit_bytes=_COMPILED_BYTES),
        )
    return _compilers[tokenizer][1]


def _xgrammar(name: str = "xgrammar") -> Any:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            "json_schema needs xgrammar. Install that.", name="xgrammar"
        ) from error
