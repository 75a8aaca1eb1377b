"""From tokens to the pieces of an answer, and to its tool calls."""

import json

import pytest

from hf_ahsd.server.choice import Choice
from hf_ahsd.server.protocol import Function
from hf_ahsd.server.tools import find_calls
from tests import tiny

CALL = '{"name": "add", "arguments": {"a": [1, {"b": "é"}]}}'


def test_a_character_of_several_tokens_is_sent_whole():
    tokenizer, pieces = tiny.byte_tokenizer(), []
    choice = Choice(tokenizer, (), ["é!"], {tiny.PAD}, None)
    for token in tokenizer.encode("a€é?é!"):
        assert not choice.has_stopped
        pieces.append(choice.add(token).text)
    assert list(filter(None, pieces)) == ["a", "€", "é?"]
    assert choice.has_stopped


@pytest.mark.parametrize(
    ("text", "rest", "count"),
    [
        (f"Wait. <tool_call>\n{CALL}\n</tool_call><tool_call>{CALL}</tool_call>", "Wait.", 2),
        (f"[TOOL_CALLS][{CALL}, {CALL}]", "", 2),
        (CALL.replace("arguments", "parameters"), "", 1),
        (other := CALL.replace("add", "other"), other, 0),
        (CALL[:-1], CALL[:-1], 0),
    ],
)
def test_calls_are_found_in_the_usual_formats(text, rest, count):
    left, calls = find_calls(text, [Function(name="add")])
    assert left == rest
    arguments = [json.loads(each["function"]["arguments"]) for each in calls]
    assert arguments == [json.loads(CALL)["arguments"]] * count
