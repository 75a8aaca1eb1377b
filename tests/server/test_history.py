"""Histories as clients send them, on templates that are as picky as real ones."""

import pytest

from hf_ahsd.io.loading.prompting import Prompting
from hf_ahsd.io.loading.setup import Setup
from hf_ahsd.server.chat.formats import FORMATS, format_of
from hf_ahsd.server.chat.history import History
from hf_ahsd.server.protocol import ChatRequest, Function
from tests.server.scripted import tokenizer_with
from tests.server.test_calls import read

TOOLS = (
    "{% for tool in tools or [] %}{{ tool.function.name + tool.function.description }}{% endfor %}"
)
CALLS = "{% for call in m.tool_calls or [] %}{{ call.function | tojson }}{% endfor %}"


def refusing(condition, tools=TOOLS, calls=CALLS, role="{{ m.role }}: "):
    check = f"{{% if {condition} %}}{{{{ raise_exception('No') }}}}{{% endif %}}"
    said = f"{role}{{{{ m.content }}}}{calls}"
    return f"{tools}{{% for m in messages %}}{check}{said}{{% endfor %}}"


TEMPLATES = {
    "no system role, and taking turns": refusing(
        "m.role != ['user', 'assistant'][loop.index0 % 2]", "", ""
    ),
    "one call a turn": refusing("m.tool_calls and m.tool_calls | length > 1"),
    "one system message": refusing("m.role == 'system' and not loop.first"),
    "short ids": refusing("m.role == 'tool' and m.tool_call_id | length != 9"),
    "no text beside reasoning": refusing("m.thinking and m.content"),
    "drops a second call": refusing(
        "false", calls=CALLS.replace("m.tool_calls or []", "(m.tool_calls or [])[:1]")
    ),
    "drops calls": refusing("false", calls="", role=""),
    "drops late system messages": TOOLS + "{% for m in messages %}"
    "{% if loop.first or m.role != 'system' %}{{ m.content }}{% endif %}" + CALLS + "{% endfor %}",
}


def call(name, arguments):
    return {"id": f"call_{name}_0123456789", "function": {"name": name, "arguments": arguments}}


MESSAGES = [
    {"role": "system", "content": "alpha"},
    {"role": "developer", "content": [{"type": "text", "text": "bravo"}]},
    {"role": "user", "content": "charlie"},
    {
        "role": "assistant",
        "content": "delta",
        "reasoning_content": "Hm.",
        "tool_calls": [call("echo", ""), call("foxtrot", '{"golf": "cut o')],
    },
    {"role": "tool", "tool_call_id": "call_echo_0123456789", "content": None},
    {"role": "tool", "tool_call_id": "call_foxtrot_0123456789", "content": "hotel"},
    {"role": "assistant", "content": None, "parsed": {"a": 1}, "tool_calls": [], "refusal": None},
    {"role": "system", "content": "india"},
    {"role": "user", "content": "juliett"},
]


@pytest.mark.parametrize("name", TEMPLATES)
def test_all_that_a_history_says_reaches_the_model(name):
    tokenizer = tokenizer_with([], TEMPLATES[name])
    prompting = Prompting(tokenizer, Setup(model="m"), context=4096)
    history = History(prompting, format_of(prompting.template), None)
    text = tokenizer.decode(history.prompt(ChatRequest(messages=MESSAGES), [Function(name="kilo")]))
    words = "alpha bravo charlie delta echo foxtrot golf hotel india juliett".split()
    assert sorted(words, key=text.index) == words
    assert "kilo" in text


def test_a_result_is_marked_where_the_template_takes_it_for_the_users_words():
    tokenizer = tokenizer_with([], TEMPLATES["drops calls"])
    prompting = Prompting(tokenizer, Setup(model="m"), context=4096)
    history = History(prompting, format_of(prompting.template), None)
    text = tokenizer.decode(history.prompt(ChatRequest(messages=MESSAGES), []))
    assert "<tool_response>\nhotel\n</tool_response>" in text


def prompt_of(template, messages, functions):
    tokenizer = tokenizer_with([], template)
    prompting = Prompting(tokenizer, Setup(model="m"), context=4096)
    history = History(prompting, format_of(template), None)
    return tokenizer.decode(history.prompt(ChatRequest(messages=messages), functions))


#: As in Gemma 4's, results belong to the model's turn, and a text after them ends that turn.
TEXT_ENDS_THE_TURN = (
    TOOLS + "{% for m in messages %}{% if m.role != 'tool' %}<|turn>{{ m.role }} "
    "{% for call in m.tool_calls or [] %}<|tool_call>call:{{ call.function.name }}{}<tool_call|>"
    "<|tool_response>{{ call.function.name }}:{{ messages[-1].content }}<tool_response|>"
    "{% endfor %}{% if m.content %}{{ m.content }}<turn|>{% endif %}{% endif %}{% endfor %}"
    "{% if messages[-1].role != 'tool' %}<|turn>assistant {% endif %}"
)


def test_the_text_beside_a_call_stands_before_it_and_the_turn_stays_open():
    asking = {"role": "assistant", "content": "Looking.", "tool_calls": [call("echo", "")]}
    messages = [MESSAGES[2], asking, MESSAGES[4] | {"content": "hotel"}]
    assert prompt_of(TEXT_ENDS_THE_TURN, messages, [Function(name="echo")]).endswith(
        "<|turn>assistant Looking.<|tool_call>call:echo{}<tool_call|>"
        "<|tool_response>echo:hotel<tool_response|>"
    )


def test_a_parameter_that_the_template_chokes_on_does_not_change_the_format():
    tools = (
        "<|channel|>{% for tool in tools or [] %}type {{ tool.function.name }}"
        "{% for name, each in tool.function.parameters.properties.items() %} {{ name }} "
        "{{ each.description }}{% if each.enum %}{{ 'default: ' + each.default }}{% endif %}"
        "{% endfor %}{% endfor %}"
    )
    properties = {"level": {"enum": [1, 2], "default": 1}, "way": {"enum": ["a"], "default": "a"}}
    function = Function(name="kilo", parameters={"type": "object", "properties": properties})
    text = prompt_of(refusing("false", tools), MESSAGES[2:3], [function])
    assert 'type kilo level {"enum": [1, 2], "default": 1} way default: a' in text


@pytest.mark.parametrize("family", FORMATS)
def test_a_template_that_shows_no_tools_asks_for_calls_that_its_parser_reads(family):
    template = f"{{# {FORMATS[family].signs[0]} #}}" + refusing("false", "", "")
    messages = [MESSAGES[2], {"role": "assistant", "tool_calls": [call("f", '{"a": "x"}')]}]
    instruction, said = prompt_of(template, messages, [Function(name="f")]).split("assistant: ")
    assert read(family, said) == ("", "", [{"a": "x"}])
    assert said[:8] in instruction
