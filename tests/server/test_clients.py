"""What Codex and `transformers chat` send."""

import json

import pytest
from openai.types.responses import Response
from transformers import GenerationConfig

from hf_ahsd.server.protocol import note_left_out
from tests.server.scripted import TEMPLATE, scripted, tokenizer_with
from tests.server.test_agents import MARKERS

SPAWN = {"type": "function", "name": "spawn", "strict": False, "parameters": {"type": "object"}}
GRAMMAR = {"type": "grammar", "syntax": "lark", "definition": 'start: "a patch"'}
CODEX = {
    "input": [{"role": "user", "content": [{"type": "input_text", "text": t} for t in "ab"]}],
    "tools": [
        {"type": "namespace", "name": "agents", "description": "Helpers.", "tools": [SPAWN]},
        {"type": "custom", "name": "apply_patch", "description": "Edits.", "format": GRAMMAR},
        {"type": "web_search", "external_web_access": False},
    ],
    "client_metadata": {"x-codex-installation-id": "1"},
    "prompt_cache_retention": "24h",
    "text": {"verbosity": "low"},
    "reasoning": {"effort": "high", "summary": "auto"},
    "include": ["reasoning.encrypted_content"],
    "store": False,
}


@pytest.fixture(scope="module")
def server():
    template = TEMPLATE.partition("{% if enable_thinking")[0]
    with scripted(tokenizer_with(MARKERS, template)) as server:
        yield server


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def respond(server, script, **fields):
    server.script = script
    reply = server.http.post("/v1/responses", json=CODEX | fields)
    assert reply.status_code == 200, reply.text
    return reply


def test_codex_has_its_tools_called_and_its_hints_taken(server, caplog):
    note_left_out.cache_clear()
    script = call("agents__spawn", task="x") + call("apply_patch", input='a "b"\n')
    reply = respond(server, script).json()
    spawned, patched = Response.model_validate(reply).output
    assert (spawned.namespace, spawned.name, spawned.arguments) == (
        "agents",
        "spawn",
        '{"task": "x"}',
    )
    assert (patched.type, patched.name, patched.input) == (
        "custom_tool_call",
        "apply_patch",
        'a "b"\n',
    )
    assert "user: a\nb<" in server.prompt and "a patch" in server.prompt
    assert "web_search" not in server.prompt
    assert all(caplog.text.count(each) == 1 for each in ("web_search", "verbosity", "effort"))

    results = [
        {"type": f"{item['type']}_output", "call_id": item["call_id"], "output": f"done {at}"}
        for at, item in enumerate(reply["output"])
    ]
    respond(server, "Good.", input=[*CODEX["input"], *reply["output"], *results])
    assert all(x in server.prompt for x in ('"agents__spawn"', '"input": "a ', "done 0", "done 1"))


def test_a_custom_call_streams(server):
    lines = respond(server, call("apply_patch", input="x"), stream=True).text.splitlines()
    events = {e["type"]: e for e in (json.loads(x[6:]) for x in lines if x.startswith("data: "))}
    assert events["response.custom_tool_call_input.done"]["input"] == "x"
    assert events["response.output_item.done"]["item"]["input"] == "x"


@pytest.mark.parametrize(
    "fields",
    [{"tools": [{"type": "functoin", "name": "f"}]}, {"tool_choice": {"type": "web_search"}}],
)
def test_what_is_no_hint_is_still_refused(server, fields):
    assert server.http.post("/v1/responses", json=CODEX | fields).status_code == 400


def test_transformers_chat(server):
    loaded = server.http.post("/load_model", json={"model": "m"})
    assert json.loads(loaded.text.removeprefix("data: "))["status"] == "ready"
    assert server.http.post("/load_model", json={"model": "other"}).status_code == 404

    def sent(**settings):
        return {"generation_config": GenerationConfig(**settings).to_json_string()}

    reply = server.chat("Hello", extra_body=sent(do_sample=True, max_new_tokens=3, top_k=5))
    assert reply.choices[0].message.content == "Hel"
    with pytest.raises(Exception, match="num_beams"):
        server.chat("Hello", extra_body=sent(num_beams=2))
