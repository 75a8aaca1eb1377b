"""Holds answers to a JSON schema, with xgrammar. That is optional, so it is imported on demand."""

import importlib
import json
import re
from collections.abc import Sequence
from types import ModuleType
from typing import Any

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from hf_ahsd.executor.model.info import model_info
from hf_ahsd.frontend.schema.check import Schema, all_schemas, check_schema, check_size
from hf_ahsd.frontend.schema.strings import STRING_KEYWORDS, is_constrained, string_rule
from hf_ahsd.support.memo import Memo
from hf_ahsd.support.tokens import as_token_set

_COMPILED_BYTES = 2**26  # of recent grammars, for each tokenizer
#: What ends a string that has no escapes, in each style of tool calls.
_DELIMITERS = {"qwen_xml": "</parameter>", "glm_xml": "</arg_value>", "gemma": '<|"|>'}
_PLACEHOLDER = "ahsd9f3a61c07be2string"
_KEY_PLACEHOLDER = re.compile(rf'Regex\("{_PLACEHOLDER}(\d+)x"(, json_string=true)?\)')
_STRING_PLACEHOLDER = re.compile(rf'((?:\\")?){_PLACEHOLDER}(\d+)x')
#: These rules keep a key apart from the declared ones. With an escape it could still spell one.
_OTHER_KEYS = re.compile(r"^\w+_addl_key(?:_\d+)+ ::= .*", re.MULTILINE)
_ESCAPED_OR_SPECIAL = re.compile(r' \| \("\\(?:["\\0abfnrtve]|x[01]\w)" [\w ]+\)')

_COMPILER = Memo[Any]()


def schema_text(schema: object, limits_size: bool = False) -> str:
    """A dict, JSON text or a pydantic model as checked JSON. It may raise ValueError."""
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
        _xgrammar().Grammar.from_ebnf(schema_grammar(text := json.dumps(schema)))
    except (ValueError, TypeError, AttributeError, RuntimeError) as error:
        raise ValueError(f"json_schema cannot be used: {error}".strip()) from error
    return text


def schema_processor(
    schema: str,
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    end_tokens: int | Sequence[int] | None,
) -> Any:
    """A logits processor for one call."""
    compiler = grammar_compiler(model, tokenizer, end_tokens)
    grammar = compiler.compile_grammar(schema_grammar(schema))
    return _xgrammar("xgrammar.contrib.hf").LogitsProcessor(grammar)


def schema_grammar(schema: str, style: str = "json") -> str:
    """The EBNF of a checked schema. `style` is xgrammar's name for a syntax of tool calls.

    xgrammar's rules for a string's length or pattern know no escapes, and let through what is not
    JSON. So it gets a placeholder for each such string, and our own rule takes that place.
    """
    root = json.loads(schema)
    strings = _replace_strings(root)
    grammar = _xgrammar().Grammar
    if style == "json":
        # With fixed whitespace more text is forced, and a model cannot lose itself in blanks.
        text = str(grammar.from_json_schema(json.dumps(root), any_whitespace=False))
    else:
        tag = {"type": "json_schema", "json_schema": root, "style": style, "max_whitespace_cnt": 2}
        text = str(grammar.from_structural_tag({"type": "structural_tag", "format": tag}))
    rules = {}

    def rule_for(number: str, has_escapes: bool) -> str:
        name = f"string_{number}_{'json' if has_escapes else 'bare'}"
        rules[name] = string_rule(
            name, strings[int(number)], None if has_escapes else _DELIMITERS[style]
        )
        return name

    text = _KEY_PLACEHOLDER.sub(lambda found: rule_for(found[1], bool(found[2])), text)
    text = _STRING_PLACEHOLDER.sub(
        lambda found: f'{found[1]}" {rule_for(found[2], bool(found[1]))} "', text
    )
    text = _OTHER_KEYS.sub(lambda rule: _ESCAPED_OR_SPECIAL.sub("", rule[0]), text)
    return text + "\n".join(rules.values())


def _replace_strings(root: Schema) -> list[Schema]:
    """Puts a placeholder for each constrained string and key, and returns their schemas."""
    strings: list[Schema] = []

    def placeholder(string: Schema) -> str:
        string = {name: string[name] for name in STRING_KEYWORDS if name in string}
        if string not in strings:
            strings.append(string)
        return f"{_PLACEHOLDER}{strings.index(string)}x"

    for schema in list(all_schemas(root)):
        if patterned := schema.get("patternProperties"):
            schema["patternProperties"] = {
                placeholder({"pattern": pattern}): each for pattern, each in patterned.items()
            }
        types = [named] if isinstance(named := schema.get("type", []), str) else named
        if "string" in types and is_constrained(schema) and not {"enum", "const"} & schema.keys():
            others = [schema | {"type": each} for each in types if each != "string"]
            schema.setdefault("anyOf", [{"const": placeholder(schema)}, *others])
    return strings


def tokenizer_info(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, end_tokens: Sequence[int]
) -> Any:
    if not end_tokens:
        raise ValueError("json_schema needs an `eos_token_id`, with which the answer can end.")
    return _xgrammar().TokenizerInfo.from_huggingface(
        tokenizer, vocab_size=model_info(model).vocabulary, stop_token_ids=end_tokens
    )


def grammar_compiler(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase | None,
    end_tokens: int | Sequence[int] | None,
) -> Any:
    if tokenizer is None:
        raise ValueError("json_schema needs `tokenizer=`, in the call or in hf_ahsd.enable.")
    stops, size = sorted(as_token_set(end_tokens)), model_info(model).vocabulary

    def build() -> Any:
        info = tokenizer_info(model, tokenizer, stops)
        return _xgrammar().GrammarCompiler(info, cache_limit_bytes=_COMPILED_BYTES)

    return _COMPILER.get(tokenizer, build, state=(len(tokenizer), size, stops))


def _xgrammar(name: str = "xgrammar") -> ModuleType:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            "json_schema needs xgrammar. Install that.", name="xgrammar"
        ) from error
