"""Histories as clients send them, on templates that are as picky as real ones."""

import pytest

from hf_ahsd.loading.prompting import Prompting
from hf_ahsd.loading.setup import Setup
from hf_ahsd.server.formats import format_of
from hf_ahsd.server.history import History
from hf_ahsd.server.protocol import ChatRequest, Function
from tests.server.scripted import tokenizer_with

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
