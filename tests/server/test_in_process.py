"""What only shows from inside the server's process."""

import pytest
from starlette.testclient import TestClient

import hf_ahsd
from hf_ahsd.engine.speculator import Speculator
from hf_ahsd.loading.pair import Pair
from hf_ahsd.loading.setup import Setup
from hf_ahsd.server.access import Access
from hf_ahsd.server.app import Api
from hf_ahsd.server.jobs import Planner
from hf_ahsd.server.service import Service
from hf_ahsd.support.free_memory import container_room

REQUEST = {"prompt": "Hello", "max_tokens": 6, "temperature": 0}


@pytest.fixture
def pair(saved_pair):
    return Pair.load(Setup(model=str(saved_pair[1])))


@pytest.fixture
def client(pair):
    with hf_ahsd.enable(pair.model, continuous_batching=2) as handle:
        api = Api("tiny", Planner(pair, None), Service(pair, handle, 4), Access([], (), True))
        with TestClient(api.application()) as client:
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


@pytest.mark.parametrize(
    ("line", "files"),
    [
        ("0::/box", ("box/memory.max", "box/memory.current", "inactive_file")),
        (
            "4:memory:/docker/outside",
            ("memory/memory.limit_in_bytes", "memory/memory.usage_in_bytes", "total_inactive_file"),
        ),
    ],
)
def test_a_containers_limit_counts_and_its_page_cache_does_not(tmp_path, line, files):
    assert container_room(tmp_path) == []
    limit, use = (tmp_path / "sys/fs/cgroup" / name for name in files[:2])
    contents = {
        tmp_path / "proc/self/cgroup": f"2:cpu:/\n{line}\n",
        limit: "1000\n",
        use: "700\n",
        use.with_name("memory.stat"): f"anon 500\n{files[2]} 200\n",
    }
    for file, text in contents.items():
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text)
    assert container_room(tmp_path) == [500]
    limit.write_text("max\n")
    assert container_room(tmp_path) == []
