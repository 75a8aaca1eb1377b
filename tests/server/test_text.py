"""From tokens to reasoning, content and tool calls, in each family's format."""

import itertools
import json
import random
import types

import pytest
import xgrammar

from hf_ahsd.server.chat.formats import FORMATS
from hf_ahsd.server.chat.grammars import Demands, structural_tag
from hf_ahsd.server.chat.parsing import AnswerParser, Dialect
from hf_ahsd.server.choice import Choice, PlainText
from hf_ahsd.server.protocol import Function
from hf_ahsd.support.text_stream import TextStream
from tests import tiny
from tests.server.scripted import tokenizer_with

PROPERTIES = {"port": {"type": "string"}, "days": {"type": "integer"}, "more": {"type": "object"}}
TIDE = Function(name="tide", parameters={"type": "object", "properties": PROPERTIES})
PORT = 'St. "É" <b>}\\\n it\'s 🌊'
FIRST, SECOND = {"port": PORT, "days": 2, "more": {"a": [True, None, -1.5]}}, {"port": "007"}
ONE, TWO, MORE = (json.dumps(each) for each in (FIRST, SECOND, FIRST["more"]))
THOUGHT = 'I could send {"name": "tide", "arguments": {}}, but not yet.'
THINK = f"<think>\n{THOUGHT}\n</think>\n\n"
#: Each reasons, says "Wait." if it can, and makes the same two calls.
ANSWERS = {
    "Hermes": f'{THINK}Wait.\n<tool_call>\n{{"name": "tide", "arguments": {ONE}}}\n</tool_call>\n'
    f'<tool_call>{{"arguments": {TWO}, "name": "tide"}}</tool_call>\n',
    "Qwen3.5": f"{THINK}Wait.\n\n<tool_call>\n<function=tide>\n<parameter=port>\n{PORT}\n"
    f"</parameter>\n<parameter=days>\n2\n</parameter>\n<parameter=more>\n{MORE}\n</parameter>\n"
    "</function>\n</tool_call>\n<tool_call>\n<function=tide>\n<parameter=port>\n007\n</parameter>\n"
    "</function>\n</tool_call>",
    "GLM": f"\n{THINK}Wait.\n<tool_call>tide\n<arg_key>port</arg_key>\n<arg_value>{PORT}"
    "</arg_value>\n<arg_key>days</arg_key>\n<arg_value>2</arg_value><arg_key>more</arg_key>"
    f"<arg_value>{MORE}</arg_value>\n</tool_call><tool_call>tide<arg_key>port</arg_key>"
    "<arg_value>007</arg_value></tool_call>",
    "LFM2": f"{THINK}Wait.<|tool_call_start|>[tide(port={PORT!r}, days=2, more={FIRST['more']},), "
    'tide(port="007")]<|tool_call_end|>',
    "Gemma 4": f"<|channel>thought\n{THOUGHT}\n<channel|>Wait.<|tool_call>call:tide{{port:"
    f'<|"|>{PORT}<|"|>,days:2,more:{{a:[true,null,-1.5]}}}}<tool_call|>'
    '<|tool_call>call:tide{port:<|"|>007<|"|>}<tool_call|>',
    "gpt-oss": f"<|channel|>analysis<|message|>{THOUGHT}<|end|><|start|>assistant<|channel|>"
    "commentary<|message|>Wait.<|end|><|start|>assistant<|channel|>commentary to=functions.tide "
    f"<|constrain|>json<|message|>{ONE}<|call|><|start|>assistant to=functions.tide<|channel|>"
    f"commentary json<|message|>{TWO}",
    "Mistral": f"[THINK]{THOUGHT}[/THINK]Wait.[TOOL_CALLS]tide[ARGS]{ONE}"
    f"[TOOL_CALLS]tide[CALL_ID]abc123456[ARGS]{TWO}",
    "Mistral 7B": f'{THINK}Wait.[TOOL_CALLS] [{{"name": "tide", "arguments": {ONE}, "id": "a"}}, '
    f'{{"name": "tide", "arguments": {TWO}}}]',
    "Llama": f'{THINK}{{"name": "tide", "parameters": {ONE}}}; '
    f'{{"name": "tide", "parameters": {TWO}}}',
}


def parse(dialect, tokens, is_cut_off=False):
    parser = AnswerParser(dialect, [TIDE], is_reasoning=False)
    return [delta for token in tokens for delta in parser.add(token)] + parser.finish(is_cut_off)


def message(deltas):
    texts, calls = {"reasoning": "", "content": ""}, []
    for kind, text in deltas:
        if kind == "call":
            calls.append([text, ""])
        elif kind == "arguments":
            calls[-1][1] += text
        else:
            texts[kind] += text
    return texts["reasoning"], texts["content"], calls


class Chunks(list):
    """A tokenizer whose tokens are these pieces of text."""

    added_tokens_decoder = types.MappingProxyType({})
    __hash__ = object.__hash__
    __eq__ = object.__eq__

    def decode(self, ids, **_):
        return "".join(self[at] for at in ids)


@pytest.mark.parametrize("family", FORMATS)
def test_any_way_of_cutting_gives_the_same_message(family):
    format, text, rng = FORMATS[family], ANSWERS[family], random.Random(0)
    tokenizer = tokenizer_with(format.markers)
    deltas = parse(Dialect(format, tokenizer), tokenizer.encode(text))
    reasoning, content, calls = expected = message(deltas)
    assert (reasoning, content) == (THOUGHT, "" if family == "Llama" else "Wait.")
    assert [(name, json.loads(arguments)) for name, arguments in calls] == [
        ("tide", FIRST),
        ("tide", SECOND),
    ]
    for count in [0, len(text) - 1, *(rng.randrange(len(text) // 2) for _ in range(25))]:
        cuts = [0, *sorted(rng.sample(range(1, len(text)), count)), len(text)]
        chunks = Chunks(text[start:end] for start, end in itertools.pairwise(cuts))
        assert message(parse(Dialect(format, chunks), range(len(chunks)))) == expected


@pytest.mark.parametrize("family", FORMATS)
def test_an_answer_that_is_cut_off_gives_the_start_of_its_arguments(family):
    tokenizer = tokenizer_with(FORMATS[family].markers)
    dialect, tokens = Dialect(FORMATS[family], tokenizer), tokenizer.encode(ANSWERS[family])
    whole = message(parse(dialect, tokens))[2]
    for end in range(len(THOUGHT), len(tokens), 7):
        calls = message(parse(dialect, tokens[:end], is_cut_off=True))[2]
        for (_, begun), (_, arguments) in zip(calls, whole, strict=False):
            assert arguments.startswith(begun.removesuffix("\ufffd"))


@pytest.mark.parametrize("has_tokens", [False, True])
@pytest.mark.parametrize("family", FORMATS)
def test_what_the_grammar_of_a_required_call_allows_is_a_call(family, has_tokens):
    schema = {
        "type": "object",
        "properties": {"port": {"enum": ["a", "b"]}, "sure": {"type": "boolean"}},
    }
    function = Function(name="tide", parameters=schema | {"required": ["port", "sure"]})
    tokenizer = tokenizer_with(FORMATS[family].markers if has_tokens else [])
    dialect, rng = Dialect(FORMATS[family], tokenizer), random.Random(0)
    tag = structural_tag(dialect, Demands(None, [function], must_call=True), False, False)
    info = xgrammar.TokenizerInfo.from_huggingface(tokenizer)
    grammar = xgrammar.GrammarCompiler(info).compile_structural_tag(tag)
    for _ in range(3):
        matcher, parser, deltas = (
            xgrammar.GrammarMatcher(grammar),
            AnswerParser(dialect, [function], False),
            [],
        )
        while not matcher.is_terminated():
            token = next(
                filter(matcher.accept_token, rng.sample(range(len(tokenizer)), len(tokenizer)))
            )
            deltas += parser.add(token)
        [(name, arguments)] = message(deltas + parser.finish(False))[2]
        assert (name, json.loads(arguments)["port"] in "ab") == ("tide", True)
        assert isinstance(json.loads(arguments)["sure"], bool)


@pytest.mark.parametrize(
    "text",
    [
        'Send {"name": "tide", "arguments": {}} for that.',
        '{"name": "tide", "height": 3}',
        "```python\nprint([1] < [2])\n```",
        "Models write <think> first.",
    ],
)
def test_text_that_looks_like_a_call_stays_text_and_streams(text):
    tokenizer = tokenizer_with([])
    deltas = parse(Dialect(FORMATS["Hermes"], tokenizer), tokenizer.encode(text))
    assert message(deltas) == ("", text, [])
    assert len(deltas) > len(text) / 3


@pytest.mark.parametrize("form", ["{}", "```json\n{}\n```", "<tool_call>[{}]</tool_call>"])
@pytest.mark.parametrize("write", [json.dumps, repr])
def test_the_ways_in_which_small_models_write_a_call(form, write):
    tokenizer, call = tokenizer_with([]), write({"name": "tide", "arguments": FIRST})
    deltas = parse(Dialect(FORMATS["Hermes"], tokenizer), tokenizer.encode(form.format(call)))
    _, content, [(name, arguments)] = message(deltas)
    assert (content, name, json.loads(arguments)) == ("", "tide", FIRST)


def test_a_marker_that_is_spelled_out_or_a_function_that_is_unknown_makes_no_call():
    tokenizer = tokenizer_with(FORMATS["Hermes"].markers)
    dialect, call = Dialect(FORMATS["Hermes"], tokenizer), '{"name": "tide", "arguments": {}}'
    spelled = f"As in <tool_call>{call}</tool_call>"
    assert message(parse(dialect, tiny.byte_tokenizer().encode(spelled))) == ("", spelled, [])
    other = call.replace("tide", "moon")
    assert message(parse(dialect, tokenizer.encode(f"<tool_call>{other}</tool_call>"))) == (
        "",
        other,
        [],
    )


def test_a_character_of_several_tokens_is_sent_whole():
    tokenizer, texts = tiny.byte_tokenizer(), []
    choice = Choice(PlainText(TextStream(tokenizer)), ["é!"], {tiny.PAD})
    for token in tokenizer.encode("a€é?é!"):
        assert not choice.has_stopped
        texts += [piece.text for piece in choice.add(token)]
    assert texts == ["a", "€", "é?"]
    assert choice.has_stopped
