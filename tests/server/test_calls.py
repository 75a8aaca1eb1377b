"""A finished call has the arguments that the model meant. Anything else comes back as content."""

import json
import random

import jsonschema
import pytest
import xgrammar

from hf_ahsd.server.chat.formats import FORMATS
from hf_ahsd.server.chat.grammars import Demands, structural_tag
from hf_ahsd.server.chat.parsing import AnswerParser, Dialect
from hf_ahsd.server.protocol import Function
from tests.schemas import random_object, random_tokens
from tests.server.scripted import tokenizer_with
from tests.server.test_text import message

KEYS = ["path", "src/a.py", "Max Speed", "é", "a-b", "$x", "12:30", "a.b[0]"]
WORDS = [
    "'",
    '"',
    "\n",
    "\t",
    "\\",
    "\\n",
    " ",
    "it's",
    "3.10",
    "null",
    "{",
    "}",
    "]",
    ")",
    ",",
    "🌊",
]
TAGS = ["</parameter>", "</function>", "<parameter=other>", "<function=f>", "a: b", "x='y'"]


def gemma(value):
    if isinstance(value, str):
        return f'<|"|>{value}<|"|>'
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{gemma(each)}" for key, each in value.items()) + "}"
    return "[" + ",".join(map(gemma, value)) + "]" if isinstance(value, list) else json.dumps(value)


def bare(value):
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def qwen(arguments):
    pairs = "".join(f"<parameter={k}>\n{bare(v)}\n</parameter>\n" for k, v in arguments.items())
    return f"<tool_call>\n<function=f>\n{pairs}</function>\n</tool_call>\n"


def glm(arguments):
    pair = "<arg_key>{}</arg_key>\n<arg_value>{}</arg_value>\n".format
    return f"<tool_call>f\n{''.join(pair(k, bare(v)) for k, v in arguments.items())}</tool_call>"


def lfm2(arguments):
    pairs = ", ".join(f"{key}={value!r}" for key, value in arguments.items())
    return f"<|tool_call_start|>[f({pairs})]<|tool_call_end|>"


def call(arguments, key="arguments"):
    return json.dumps({"name": "f", key: arguments}, ensure_ascii=False)


WRITERS = {
    "Hermes": lambda a: f"<tool_call>\n{call(a)}\n</tool_call>\n",
    "Qwen3.5": qwen,
    "GLM": glm,
    "LFM2": lfm2,
    "Gemma 4": lambda a: f"<|tool_call>call:f{gemma(a)}<tool_call|>",
    "gpt-oss": lambda a: (
        f"<|channel|>commentary to=functions.f json<|message|>{json.dumps(a)}<|call|>"
    ),
    "Mistral": lambda a: f"[TOOL_CALLS]f[ARGS]{json.dumps(a)}",
    "Mistral 7B": lambda a: f"[TOOL_CALLS] [{call(a)}]",
    "Llama": lambda a: f"<|python_tag|>{call(a, 'parameters')}<|eom_id|>",
}
TOKENIZERS = {family: tokenizer_with(format.markers) for family, format in FORMATS.items()}


def read(family, text, properties=None, is_reasoning=False, **schema):
    tokenizer = TOKENIZERS[family]
    parameters = {"type": "object", "properties": properties or {}} | schema
    function = Function(name="f", parameters=parameters)
    parser = AnswerParser(Dialect(FORMATS[family], tokenizer), [function], is_reasoning)
    tokens = tokenizer.encode(text) if isinstance(text, str) else text
    deltas = [delta for token in tokens for delta in parser.add(token)]
    reasoning, content, calls = message(deltas + parser.finish(False))
    return reasoning, content, [json.loads(arguments) for _, arguments in calls]


def random_value(rng, words, depth=0):
    kind = rng.choice(["string"] * 4 + ["number", "boolean"] + ["array", "object"] * (depth < 2))
    if kind == "string":
        return "".join(rng.choices(words, k=rng.randrange(6))), {"type": kind}
    if kind in ("number", "boolean"):
        return rng.choice([7, -1.5, 1e-7] if kind == "number" else [True, False]), {"type": kind}
    pairs = {key: random_value(rng, words, depth + 1) for key in rng.sample(KEYS, rng.randrange(3))}
    if kind == "array":
        return [value for value, _ in pairs.values()], {"type": kind}
    return {key: value for key, (value, _) in pairs.items()}, {"type": kind}


@pytest.mark.parametrize("family", FORMATS)
def test_random_arguments_are_read_back(family):
    # Gemma's quote and GLM's key cannot be told from what they stand for if a value has them too.
    markers = [each for each in FORMATS[family].markers if each not in ('<|"|>', "<arg_key>")]
    for seed in range(150):
        rng = random.Random(seed)
        words = WORDS + TAGS + markers
        pairs = {key: random_value(rng, words) for key in rng.sample(KEYS, rng.randrange(4))}
        arguments = {key: value for key, (value, _) in pairs.items()}
        properties = {key: schema for key, (_, schema) in pairs.items()}
        text = WRITERS[family](arguments) * (count := rng.randint(1, 2))
        assert read(family, text, properties) == ("", "", [arguments] * count), seed


@pytest.mark.parametrize("family", FORMATS)
def test_a_damaged_call_is_json_of_the_right_types_or_content(family):
    properties = {"path": {"type": "string"}, "n": {"type": "integer"}, "on": {"type": "array"}}
    tokens = TOKENIZERS[family].encode(WRITERS[family]({"path": "a b", "n": 12, "on": [True]}))
    for at in range(1, len(tokens) - 1):
        for damaged in (tokens[:at] + tokens[at + 1 :], tokens[: at + 1] + tokens[at:]):
            _, content, calls = read(family, damaged, properties)
            assert content or calls
            for arguments in calls:
                jsonschema.validate(arguments, {"properties": properties})


@pytest.mark.parametrize("family", ["Hermes", "Qwen3.5", "GLM", "Gemma 4"])
def test_whatever_a_strict_tools_grammar_allows_is_a_valid_call(family):
    tokenizer = TOKENIZERS[family]
    compiler = xgrammar.GrammarCompiler(xgrammar.TokenizerInfo.from_huggingface(tokenizer))
    ending = {"Qwen3.5": "\n</parameter>", "GLM": "</arg_value>", "Gemma 4": '<|"|>'}.get(
        family, ""
    )
    for seed in range(25):
        schema = random_object(rng := random.Random(seed), keys=KEYS[:5])
        demands = Demands(None, [Function(name="f", parameters=schema)], must_call=True)
        tag = structural_tag(Dialect(FORMATS[family], tokenizer), demands, False, False)
        tokens = random_tokens(compiler.compile_structural_tag(tag), tokenizer, rng, ending)
        _, content, calls = read(family, tokens, **schema)
        assert (content, len(calls)) == ("", 1), (seed, tokenizer.decode(tokens))
        jsonschema.validate(calls[0], schema)


STRING, INTEGER = {"type": "string"}, {"type": "integer"}
DEFINITIONS = {
    "Version": {"enum": ["3.9", "3.10"], "type": "string"},
    "Loop": {"anyOf": [{"$ref": "#/$defs/Loop"}, STRING]},
}


@pytest.mark.parametrize("family", ["Qwen3.5", "GLM"])
@pytest.mark.parametrize(
    ("written", "schema", "meant"),
    [
        ("3.10", {"$ref": "#/$defs/Version"}, "3.10"),
        ("3.10", {"anyOf": [{"allOf": [{"$ref": "#/$defs/Version"}]}, {"type": "null"}]}, "3.10"),
        ("3.10", {"anyOf": [{"type": "number"}, {"const": "3.10"}]}, 3.1),
        ("3.10", {"enum": [1, "3.10"]}, "3.10"),
        ("7", {"$ref": "#/$defs/Loop"}, "7"),
        ("2024", {"anyOf": [STRING, {"type": "array", "items": STRING}]}, "2024"),
        ('["a"]', {"anyOf": [STRING, {"type": "array", "items": STRING}]}, ["a"]),
        ("['a', 1]", {"type": "array", "items": STRING}, ["a", "1"]),
        ("true", {"const": "true"}, "true"),
        ("None", {"type": ["string", "null"]}, None),
        ("2.0", INTEGER, 2),
        ("NaN", {}, "NaN"),
    ],
)
def test_a_bare_value_gets_a_type_that_its_schema_allows(family, written, schema, meant):
    text = WRITERS[family]({"a": written})
    [arguments] = read(family, text, {"a": schema}, **{"$defs": DEFINITIONS})[2]
    assert (arguments, type(arguments["a"])) == ({"a": meant}, type(meant))


FUNCTION = "<function=f>\n<parameter=a>\nx\n</parameter>\n</function>"
NESTED = "Write\n<parameter=k>\n1\n</parameter>\n<parameter=m>\n2\n</parameter>"


@pytest.mark.parametrize(
    ("family", "text", "meant"),
    [
        ("Qwen3.5", qwen({"a": "x</parameter>y", "n": 1}), {"a": "x</parameter>y", "n": 1}),
        ("Qwen3.5", qwen({"a": NESTED, "n": 1}), {"a": NESTED, "n": 1}),
        ("Qwen3.5", qwen({"a": "x", "n": 1}).replace("</parameter>\n", ""), {"a": "x", "n": 1}),
        ("GLM", glm({"a": "x", "n": 1}).replace("</arg_value>\n", ""), {"a": "x", "n": 1}),
        ("Qwen3.5", FUNCTION, {"a": "x"}),
        ("Qwen3.5", FUNCTION + "\n</tool_call>", {"a": "x"}),
        ("LFM2", lfm2({"a": "A", "n": 1}).replace("A", "it's here"), {"a": "it's here", "n": 1}),
        ("LFM2", lfm2({"a": "A"}).replace("A", "f('a')\ng('b')"), {"a": "f('a')\ng('b')"}),
        ("Gemma 4", WRITERS["Gemma 4"]({"a": 'x<|"|>y', "n": 1}), {"a": 'x<|"|>y', "n": 1}),
        ("Hermes", call({"a": "A"}).replace("A", "x\ny"), {"a": "x\ny"}),
        ("Hermes", call({"a": "A", "n": "2"}).replace('"A"', "3.10"), {"a": "3.10", "n": 2}),
        ("Hermes", call({"a": "x", "n": None}), {"a": "x"}),
        ("Hermes", f"<tool_call>{call(json.dumps({'n': 1}))}</tool_call>", {"n": 1}),
        ("Hermes", f"<tool_call>{call({'n': 1})[:-1]}</tool_call>", {"n": 1}),
        ("Llama", '{"type": "function", "name": "f", "parameters": {"n": 1}}', {"n": 1}),
        ("Llama", f'{{"type": "function", "function": {call({"n": 1})}}}', {"n": 1}),
    ],
)
def test_the_ways_in_which_models_stray_from_their_format(family, text, meant):
    assert read(family, text, {"a": STRING, "n": INTEGER}) == ("", "", [meant])


@pytest.mark.parametrize(
    ("family", "text"),
    [
        ("Hermes", '<tool_call>{"name": "f", "arguments": {"a": "kept</tool_call>'),
        ("Hermes", '<tool_call>{"name": "f", "arguments": {"n": 1}, "a": "kept"}}</tool_call>'),
        ("Hermes", '<tool_call>{"name": "f", "arguments": "kept"}</tool_call>'),
        ("Hermes", '<tool_call>{"name": "f", "arguments": {"a": "kept", "a": "b"}}</tool_call>'),
        ("Mistral", '[TOOL_CALLS]f[ARGS]{"n": 1}, "a": "kept"}'),
        ("LFM2", "<|tool_call_start|>[f(a='kept' n='1')]<|tool_call_end|>"),
        ("LFM2", "<|tool_call_start|>[f('kept')]<|tool_call_end|>"),
        ("Qwen3.5", qwen({"n": "kept"})),
        ("Qwen3.5", "<tool_call>\n<function=f>\n<parameter=a>\nkept"),
        ("Qwen3.5", f"```\n{FUNCTION}\n```\nis kept as an example."),
    ],
)
def test_what_cannot_be_read_as_a_call_is_content(family, text):
    _, content, calls = read(family, text, {"a": STRING, "n": INTEGER})
    assert ("kept" in content, calls) == (True, [])


def test_a_broken_call_spoils_no_other_and_no_text_is_lost():
    good, broken = WRITERS["Hermes"]({"n": 1}), "<tool_call>{oops}</tool_call>"
    assert read("Hermes", f"{broken}{good}Done.") == ("", "{oops}Done.", [{"n": 1}])
    assert read("Llama", f"{call({'n': 1})}\nDone.") == ("", "Done.", [{"n": 1}])
    assert read("Qwen3.5", f"I will.\n\n{FUNCTION}") == ("", "I will.", [{"a": "x"}])


@pytest.mark.parametrize("family", ["Hermes", "Qwen3.5", "Gemma 4", "GLM", "LFM2"])
def test_a_call_that_ends_the_reasoning_counts_and_one_that_is_quoted_does_not(family):
    text, closing = WRITERS[family]({"n": 1}), FORMATS[family].reasoning[1].strip("`")
    assert read(family, f"So.{text}{text}", is_reasoning=True) == ("So.", "", [{"n": 1}] * 2)
    for ending in (" would do.", closing):
        reasoning, _, calls = read(family, f"So.{text}{ending}", is_reasoning=True)
        assert ("1" in reasoning, calls) == (True, [])


@pytest.mark.parametrize(
    "header", ["final <|constrain|>json", "final<|constrain|>JSON", "final json"]
)
def test_the_header_of_a_gpt_oss_message_is_no_text(header):
    thought = "<|channel|>analysis<|message|>Hm.<|end|>"
    text = f'{thought}<|start|>assistant<|channel|>{header}<|message|>{{"a":1}}'
    assert read("gpt-oss", text) == ("Hm.", '{"a":1}', [])
