"""`hf-ahsd serve` in a process of its own, over loopback, with OpenAI's client."""

import contextlib
import http.client
import json
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import openai
import pytest
import torch
from prometheus_client.parser import text_string_to_metric_families
from transformers import AutoModelForCausalLM

from hf_ahsd.server.app import MOST_BODY_BYTES
from tests import tiny
from tests.commands import run
from tests.frontend.test_json_schema import Verdict

KEY, OTHER_KEY, TOKENIZER = "secret", "other", tiny.byte_tokenizer()
CHAT = [{"role": "user", "content": "Tell me a long story, please."}]
#: Only letters, so that every token is text, and the answer never ends.
LETTERS = {str(token): 100 for token in TOKENIZER.encode("abcdefghijklmnopqrstuvwxyz")}
GREEDY = {"model": "tiny", "temperature": 0, "max_tokens": 24, "logit_bias": LETTERS}
TOOL = {
    "type": "function",
    "function": {"name": "judge", "parameters": Verdict.model_json_schema()},
}


@contextlib.contextmanager
def serving(*options, keys=(KEY, OTHER_KEY)):
    command = [sys.executable, "-m", "hf_ahsd", "serve", "--port=0", "--served-name=tiny"]
    command += [*(f"--api-key={key}" for key in keys), *options]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            url = next(line.split()[-1] for line in process.stderr if line.startswith("Serving"))
            with openai.OpenAI(base_url=url, api_key=KEY, max_retries=0, timeout=120) as client:
                yield client, process
        finally:
            process.kill()


@pytest.fixture(scope="module")
def client(saved_pair):
    with serving(*saved_pair) as (client, _):
        yield client


def connect(client, method, path, body=None, key=KEY, **headers):
    connection = http.client.HTTPConnection(urlsplit(str(client.base_url)).netloc, timeout=120)
    connection.request(method, path, body, {"Authorization": f"Bearer {key}", **headers})
    return connection


def metrics(client):
    text = connect(client, "GET", "/metrics").getresponse().read().decode()
    families = text_string_to_metric_families(text)
    return {sample.name: sample.value for family in families for sample in family.samples}


def wait_for(client, name, value):
    deadline = time.monotonic() + 120
    while (now := metrics(client))[name] != value:
        assert time.monotonic() < deadline
        time.sleep(0.01)
    return now


def answer(client, **fields):
    return client.chat.completions.create(**{"messages": CHAT} | GREEDY | fields)


def content(client, **fields):
    return answer(client, **fields).choices[0].message.content


def test_a_chat_equals_plain_whole_and_streamed(client, saved_pair):
    prompt = TOKENIZER.apply_chat_template(CHAT, return_tensors="pt")
    biases, length = {(int(token),): 100.0 for token in LETTERS}, prompt["input_ids"].shape[1]
    model = AutoModelForCausalLM.from_pretrained(saved_pair[1])
    plain = model.generate(**prompt, max_new_tokens=24, sequence_bias=biases)[0, length:]
    [whole] = answer(client).choices
    assert (whole.message.content, whole.finish_reason) == (TOKENIZER.decode(plain), "length")
    *chunks, last = answer(client, stream=True, stream_options={"include_usage": True})
    assert "".join(each.choices[0].delta.content for each in chunks) == whole.message.content
    assert [each.choices[0].delta.role for each in chunks[:2]] == ["assistant", None]
    assert (last.usage.prompt_tokens, last.usage.completion_tokens) == (length, 24)
    assert last.usage.prompt_tokens_details.cached_tokens == length - 1
    assert metrics(client)["ahsd_prefix_cache_hit_tokens_total"] >= length - 1


def test_completions_take_several_prompts_and_give_the_models_logprobs(client, saved_pair):
    fields = GREEDY | {"logit_bias": {}, "max_tokens": 3, "logprobs": 2}
    choices = client.completions.create(prompt=["One", "Two"], **fields).choices
    [by_ids] = client.completions.create(prompt=TOKENIZER.encode("Two"), **fields).choices
    assert [each.index for each in choices] == [0, 1]
    assert by_ids.logprobs == choices[1].logprobs != choices[0].logprobs
    model = AutoModelForCausalLM.from_pretrained(saved_pair[1])
    best = model(torch.tensor([TOKENIZER.encode("One")])).logits[0, -1].log_softmax(-1).topk(2)[0]
    assert choices[0].logprobs.token_logprobs[0] == pytest.approx(best[0].item(), abs=1e-3)
    [first, *_] = (
        answer(client, logprobs=True, top_logprobs=3, logit_bias={}).choices[0].logprobs.content
    )
    assert len(first.top_logprobs) == 3 and first.top_logprobs[0].bytes == first.bytes


def test_a_stop_string_is_never_sent(client):
    text = content(client)
    expected = text[: text.index(stop := text[9:13])]
    [choice] = answer(client, stop=["?", stop]).choices
    assert (choice.message.content, choice.finish_reason) == (expected, "stop")
    chunks = answer(client, stop=stop, stream=True)
    assert "".join(each.choices[0].delta.content for each in chunks) == expected


def test_a_seed_repeats_its_samples_and_penalties_count(client):
    def samples(seed):
        return [c.message.content for c in answer(client, temperature=2, seed=seed, n=3).choices]

    assert samples(1) == samples(1)
    assert len({*samples(1), *samples(2)}) == 6
    assert len(set(content(client, frequency_penalty=2))) > len(set(content(client)))


def test_a_request_sets_its_own_budget(client):
    before = metrics(client)["ahsd_diverged_total"]
    content(client, max_tokens=200)
    assert metrics(client)["ahsd_diverged_total"] == before
    content(client, max_tokens=200, extra_body={"max_divergence": 0.5})
    assert 0 < metrics(client)["ahsd_diverged_total"] - before <= 101


def test_formats_and_tools_are_enforced(client):
    fields = {"model": "tiny", "messages": [{"role": "user", "content": "Well?"}], "max_tokens": 99}
    parsed = client.chat.completions.parse(**fields, response_format=Verdict)
    assert isinstance(parsed.choices[0].message.parsed, Verdict)
    for choice in ("required", {"type": "function", "function": {"name": "judge"}}):
        [called] = client.chat.completions.create(
            **fields, tools=[TOOL], tool_choice=choice
        ).choices
        [call] = called.message.tool_calls
        assert (called.finish_reason, call.function.name) == ("tool_calls", "judge")
        Verdict.model_validate_json(call.function.arguments)
    with client.chat.completions.stream(**fields, tools=[TOOL], tool_choice="required") as stream:
        assert stream.get_final_completion().choices[0].message.tool_calls
    result = {"role": "tool", "tool_call_id": call.id, "content": "done"}
    assert content(client, messages=[*fields["messages"], called.message, result])


def schema_format(schema):
    return {
        "response_format": {"type": "json_schema", "json_schema": {"name": "x", "schema": schema}}
    }


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"reasoning_effort": "high"}, "no setting for reasoning_effort"),
        ({"custom_generate": "some/where"}, "custom_generate"),
        ({"temperature": "hot"}, "temperature"),
        ({"n": 17}, "n: "),
        ({"max_divergence": 2}, "max_divergence"),
        ({"repetition_penalty": 1e-300}, "repetition_penalty"),
        ({"top_logprobs": 2}, "needs logprobs"),
        ({"logit_bias": {"999": 1}}, "no token id"),
        ({"tool_choice": "required"}, "not in tools"),
        ({"messages": [{"role": "user", "content": "a" * 600}]}, "context is 512"),
        ({"messages": [{"role": "king", "content": "a"}]}, "role"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "image_url"),
        (schema_format({"$ref": "file:///schema.json"}), "only into the schema itself"),
        (schema_format({"description": "a" * 2**16}), "larger than"),
        (schema_format({"type": "colour"}), "cannot be used"),
    ],
)
def test_what_cannot_be_honoured_is_a_400(client, fields, cause):
    with pytest.raises(openai.BadRequestError, match=cause) as refusal:
        answer(client, extra_body=fields)
    assert refusal.value.type == "invalid_request_error"


def test_the_key_the_name_and_the_size_are_checked(client):
    assert [model.id for model in client.models.list()] == ["tiny"]
    with pytest.raises(openai.NotFoundError):
        answer(client, model="/another/model")
    for path, status in (("/health", 200), ("/metrics", 401), ("/v1/models", 401), ("/x", 404)):
        assert connect(client, "GET", path, key="wrong").getresponse().status == status
    for body in (b"{", b"[]", b"\xff", b'{"prompt": "\\ud800"}', b"[" * 10**5):
        response = connect(client, "POST", "/v1/completions", body).getresponse()
        assert response.status == 400 and json.load(response)["error"]["message"]
    with pytest.raises(openai.APIStatusError, match="413"):
        answer(client, user="a" * MOST_BODY_BYTES)


def cached_tokens(client, prompt, **fields):
    reply = client.completions.create(prompt=prompt, **GREEDY, extra_body=fields)
    return reply.usage.prompt_tokens_details.cached_tokens


@pytest.mark.slow
def test_callers_learn_nothing_of_each_others_prompts(client):
    prompt, other = "My door code is 739104. " * 10, client.with_options(api_key=OTHER_KEY)
    fields = ("user", "safety_identifier", "prompt_cache_key", "cache_salt")
    narrowings = [{}, *({field: value} for field in fields for value in ("ann", "bob", KEY))]
    for expected in (0, len(prompt) - 1):
        found = {cached_tokens(c, prompt, **each) for c in (client, other) for each in narrowings}
        assert found == {expected}


@pytest.mark.slow
def test_without_a_key_no_web_page_gets_an_answer(saved_pair):
    page, body = "http://localhost:3000", json.dumps(GREEDY | {"prompt": "a"})
    with serving(*saved_pair, f"--allow-origin={page}/", keys=()) as (client, _):

        def post(**headers):
            headers = {"Content-Type": "application/json; charset=utf-8"} | headers
            return connect(client, "POST", "/v1/completions", body, **headers).getresponse()

        assert content(client)
        assert post(**{"Content-Type": "text/plain"}).status == 415
        for host in ("localhost", "LOCALHOST:80", "[::1]:8000", "127.0.0.1"):
            assert post(Host=host).status == 200
        for host in ("site.example", "localhost.site.example", "127.0.0.1.example", "a@localhost"):
            assert post(Host=host).status == 403
        for origin in ("https://site.example", "null", "http://localhost:3001"):
            assert post(Origin=origin).status == 403
        assert connect(client, "GET", "/metrics", Host="site.example").getresponse().status == 403

        asking = {"Origin": page, "Access-Control-Request-Method": "POST"}
        preflight = connect(client, "OPTIONS", "/v1/completions", **asking).getresponse()
        for response in (preflight, post(Origin=page)):
            assert (response.status, response.headers["Access-Control-Allow-Origin"]) == (200, page)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--host=0.0.0.0"], "Give --api-key, or --no-api-key"),
        (["--host=0.0.0.0", "--api-key="], "empty"),
        (["--api-key=a", "--no-api-key"], "cannot go with"),
    ],
)
def test_an_open_server_has_to_be_asked_for(options, cause, capsys, monkeypatch):
    monkeypatch.delenv("HF_AHSD_API_KEY", raising=False)
    assert run("serve", "--model=/no/such/model", *options) == 2
    assert cause in capsys.readouterr().err


def test_answers_to_many_clients_are_not_mixed_up(client):
    def ask(number):
        return content(client, messages=[{"role": "user", "content": f"Number {number}"}])

    assert list(ThreadPoolExecutor(12).map(ask, range(24))) == list(map(ask, range(24)))


@pytest.fixture
def long_model(tmp_path):
    tiny.build(vocab_size=257, max_position_embeddings=2**20).save_pretrained(tmp_path)
    TOKENIZER.save_pretrained(tmp_path)
    return f"--model={tmp_path}"


def endless(client, stream):
    body = json.dumps(GREEDY | {"prompt": "a", "max_tokens": 10**6, "stream": stream})
    return connect(client, "POST", "/v1/completions", body)


@pytest.mark.slow
def test_a_full_queue_a_hang_up_and_sigterm(long_model):
    options = "--batch-size=2", "--max-queue=1", "--grace-seconds=120"
    with serving(long_model, *options) as (client, process):
        connections = [endless(client, stream=True)]
        wait_for(client, "ahsd_queue_running", 1)
        assert content(client)  # though nobody reads that stream
        connections += [endless(client, stream=False), endless(client, stream=False)]
        wait_for(client, "ahsd_queue_waiting", 1)
        with pytest.raises(openai.RateLimitError):
            answer(client)
        for each in connections:
            each.close()
        wait_for(client, "ahsd_queue_waiting", 0)
        wait_for(client, "ahsd_queue_running", 0)

        chunks = answer(client, max_tokens=1500, stream=True)
        process.terminate()
        assert sum(len(each.choices[0].delta.content) for each in chunks) == 1500
        assert process.wait(60) == 0


@pytest.mark.slow
def test_no_client_keeps_the_server_from_exiting(long_model):
    with serving(long_model, "--grace-seconds=1") as (client, process):
        unread = endless(client, stream=True)
        half_sent = connect(client, "POST", "/v1/completions", "{", **{"Content-Length": "99"})
        wait_for(client, "ahsd_queue_running", 1)
        process.terminate()
        with contextlib.closing(unread), contextlib.closing(half_sent):
            assert process.wait(60) == 0


@pytest.mark.slow
def test_the_limit_on_keys_and_values_is_like_a_context(long_model):
    with serving(long_model, "--max-kv-memory=100KB") as (client, _):
        with pytest.raises(openai.BadRequestError, match="max_kv_memory is 100,000"):
            content(client, messages=[{"role": "user", "content": "a" * 1000}])
        reply = answer(client, max_tokens=1000)
        assert reply.choices[0].finish_reason == "length"
        assert 100 < reply.usage.total_tokens < 400
