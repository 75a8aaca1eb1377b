"""What only shows from inside the server's process."""

import pytest

from hf_ahsd.engine.speculator import Speculator
from hf_ahsd.io.loading.pair import Pair
from hf_ahsd.io.loading.setup import Setup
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
def test_a_request_that_falls_back_reads_one_token_a_pass(client, pair):
    pair.model.generation_config.output_hidden_states = True
    pair.model.generation_config.return_dict_in_generate = True
    widths = []
    embedding = pair.model.get_input_embeddings()
    embedding.register_forward_pre_hook(lambda _, ids: widths.append(ids[0].shape[1]))
    assert client.post("/v1/completions", json=REQUEST).status_code == 200
    assert widths == [5, 1, 1, 1, 1, 1]
