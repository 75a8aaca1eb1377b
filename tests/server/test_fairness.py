"""No request holds another up: not by its schema, and not by its number of choices."""

import json
import multiprocessing
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from hf_ahsd.engine.sampling import background_grammar
from hf_ahsd.engine.sequence.grammar import XGrammarGuide
from hf_ahsd.server import grammar_compiler
from hf_ahsd.server.chat.grammars import GrammarOrder
from hf_ahsd.server.protocol import ApiError
from hf_ahsd.server.service import Service
from tests.engine.test_continuous_batching import wait_until
from tests.server import test_server
from tests.server.in_process import load_pair, serving

PLAIN = {"prompt": "Hi", "max_tokens": 12, "temperature": 0}
WORDS = {"type": "string", "pattern": "^[a-z ]{40}$"}
SHAPED = PLAIN | {"response_format": {"type": "json_schema", "json_schema": {"schema": WORDS}}}


@pytest.fixture
def client(saved_pair):
    with serving(load_pair(saved_pair), continuous_batching=4) as client:
        yield client


def text(client, request):
    reply = client.post("/v1/completions", json=request)
    assert reply.status_code == 200, reply.text
    return reply.json()["choices"][0]["text"]


def test_others_go_on_while_a_mask_takes_long(client, monkeypatch):
    expected = [text(client, each) for each in (SHAPED, PLAIN)]
    masks, may_end, own = [], threading.Event(), XGrammarGuide.bitmask

    def slow(guide):
        masks.append(guide)
        assert len(masks) < 5 or may_end.wait(60)
        return own(guide)

    monkeypatch.setattr(XGrammarGuide, "bitmask", slow)
    with ThreadPoolExecutor(1) as thread:
        shaped = thread.submit(text, client, SHAPED)
        wait_until(lambda: len(masks) >= 5)
        assert text(client, PLAIN) == expected[1] and not shaped.done()
        may_end.set()
        assert shaped.result() == expected[0]


def test_masks_that_stay_slow_end_their_request(client, monkeypatch):
    monkeypatch.setattr(background_grammar, "_LONGEST_MASK_SECONDS", 0)
    reply = client.post("/v1/completions", json=SHAPED)
    assert (reply.status_code, reply.json()["error"]["code"]) == (400, "schema_too_complex")


class Endless(GrammarOrder):
    def compiled_by(self, compiler):
        threading.Event().wait(120)


@pytest.mark.parametrize("status", [400, 503])
def test_a_compile_is_ended_by_its_limit_or_by_a_hang_up(status, monkeypatch):
    import xgrammar

    is_abandoned, before = threading.Event(), multiprocessing.active_children()
    if status == 400:
        monkeypatch.setattr(grammar_compiler, "MOST_SECONDS", 0.1)
    else:
        is_abandoned.set()
    compiler = grammar_compiler.GrammarCompiler(lambda: xgrammar.TokenizerInfo(["a", "b"]))
    with pytest.raises(ApiError) as refusal:
        compiler.compile(Endless(None), is_abandoned)
    assert refusal.value.status == status and multiprocessing.active_children() == before


def test_many_choices_leave_a_slot_free_and_all_get_their_turn(client, monkeypatch):
    running, own = [], Service._start

    def start(service, run, index):
        own(service, run, index)
        running.append(run.active)

    monkeypatch.setattr(Service, "_start", start)
    choices = client.post("/v1/completions", json=PLAIN | {"n": 16}).json()["choices"]
    assert (len(running), max(running)) == (16, 3)
    assert {each["text"] for each in choices} == {text(client, PLAIN)}


@pytest.mark.slow
def test_the_end_of_the_grace_period_is_an_error_in_the_protocols_form(saved_pair):
    endless = {
        "n": 16,
        "max_tokens": 400,
        "extra_body": {"ignore_eos": True},
        "presence_penalty": 1,
    }
    with test_server.serving(*saved_pair, "--grace-seconds=1", "--batch-size=1") as (
        client,
        process,
    ):
        with ThreadPoolExecutor(1) as thread:
            stream = test_server.answer(client, **endless, stream=True)
            whole = thread.submit(test_server.answer, client, **endless)
            test_server.wait_for(client, "ahsd_queue_waiting", 1)
            process.send_signal(signal.SIGTERM)
            with pytest.raises(openai.APIError, match="shutting down"):
                list(stream)
            assert json.loads(whole.exception().response.text)["error"]["code"] == "shutting_down"
        assert process.wait(60) == 0
        assert "Traceback" not in process.stderr.read()
