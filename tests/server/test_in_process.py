"""What only shows from inside the server's process."""

import threading

import pytest

from hf_ahsd.engine.speculator import Speculator
from hf_ahsd.io.loading.pair import Pair
from hf_ahsd.io.loading.setup import Setup
from tests import tiny
from tests.server.in_process import serving

REQUEST = {"prompt": "Hello", "max_tokens": 6, "temperature": 0}


@pytest.fixture
def pair(saved_pair):
    return Pair.load(Setup(model=str(saved_pair[1])))


@pytest.fixture
def client(pair):
    with serving(pair) as client:
        yield client


def test_a_fault_in_the_engine_is_a_logged_500(client, monkeypatch, caplog):
    def failing(*_):
        raise ValueError("a bug of ours")

    with monkeypatch.context() as patch:
        patch.setattr(Speculator, "step", failing)
        assert client.post("/v1/completions", json=REQUEST).status_code == 500
    assert "a bug of ours" in caplog.text
    assert client.post("/v1/completions", json=REQUEST).status_code == 200


@pytest.mark.filterwarnings("ignore:AHSD cannot")
def test_a_request_that_falls_back_reads_one_token_a_pass(pair):
    pair.model.generation_config.output_hidden_states = True
    pair.model.generation_config.return_dict_in_generate = True
    widths = []
    embedding = pair.model.get_input_embeddings()
    embedding.register_forward_pre_hook(lambda _, ids: widths.append(ids[0].shape[1]))
    with serving(pair) as client:
        assert client.post("/v1/completions", json=REQUEST).status_code == 200
    assert widths == [5, 1, 1, 1, 1, 1]


@pytest.mark.filterwarnings("ignore:AHSD cannot")
@pytest.mark.parametrize("setting", [{"min_new_tokens": 1}, {"output_hidden_states": True}])
def test_a_model_that_needs_generate_answers_and_scores_as_the_engine_does(pair, setting):
    sampled = {"temperature": 0.9, "top_p": 0.9, "seed": 3, "repetition_penalty": 1.3}
    scored = {"echo": True, "logprobs": 2, "ignore_eos": True}
    bodies = [REQUEST | scored, REQUEST | scored | {"max_tokens": 0}, REQUEST | sampled]

    def choices():
        with serving(pair) as client:
            return [client.post("/v1/completions", json=b).json()["choices"][0] for b in bodies]

    expected = choices()
    vars(pair.model.generation_config).update(setting, eos_token_id=tiny.PAD)
    found = choices()
    for ours, engines in zip(found[:2], expected, strict=False):
        assert ours["text"] == engines["text"]
        values = [each["logprobs"]["token_logprobs"][1:] for each in (ours, engines)]
        assert values[0] == pytest.approx(values[1], abs=1e-3)
    if "min_new_tokens" in setting:  # transformers' own loop draws other numbers
        assert found[2]["text"] == expected[2]["text"]


def test_jobs_reach_the_engine_with_no_call_of_generate_and_no_thread(pair, monkeypatch):
    pair.model.generation_config.suppress_tokens = list(range(100, 257))
    with serving(pair) as client:
        monkeypatch.setattr(type(pair.model), "generate", None)
        earlier = set(threading.enumerate())
        reply = client.post("/v1/completions", json=REQUEST | {"n": 4, "temperature": 2}).json()
        assert not any("generate" in thread.name for thread in set(threading.enumerate()) - earlier)
    assert [choice["text"].isascii() for choice in reply["choices"]] == [True] * 4
