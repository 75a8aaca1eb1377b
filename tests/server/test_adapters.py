"""Many adapters over one base."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from transformers import AutoModelForCausalLM

from hf_ahsd.cli.serve import split_adapters
from hf_ahsd.io.loading.pair import Pair
from hf_ahsd.io.loading.setup import Setup
from hf_ahsd.server.decoders import GenerateDecoder
from tests.executor.forward.test_core_adapters import adapted
from tests.server import test_server
from tests.server.in_process import serving

REQUEST = {"prompt": "A prompt that is long enough to be cached. ", "max_tokens": 8}
REQUEST |= {"temperature": 0, "logit_bias": test_server.LETTERS}
MODELS = {"base": "__base__", "a": "adapter_0", "b": "adapter_1"}


def saved(saved_pair, folder, **options):
    adapted(AutoModelForCausalLM.from_pretrained(saved_pair[1]), **options).save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="module")
def folders(saved_pair, tmp_path_factory):
    kinds = {"r": 4}, {"r": 16, "target_modules": ["v_proj", "up_proj"]}
    return [saved(saved_pair, tmp_path_factory.mktemp("adapter"), **each) for each in kinds]


def ask(client, model=None, **fields):
    reply = client.post("/v1/completions", json=REQUEST | {"model": model} | fields).json()
    assert reply["model"] == model or model is None
    [choice] = reply["choices"]
    return choice["text"], choice["logprobs"] and choice["logprobs"]["token_logprobs"][1:]


@pytest.mark.parametrize("has_core", [True, False])
def test_each_request_gets_what_its_adapter_gives_alone(
    has_core, saved_pair, folders, request, monkeypatch
):
    if has_core:
        monkeypatch.setattr(GenerateDecoder, "start", None)  # all of them share passes
    else:
        request.getfixturevalue("without_core")
    expected, scoring = [], {"echo": True, "logprobs": 0}
    for folder in (None, *folders):
        with serving(Pair.load(Setup(model=saved_pair[1], adapter=folder, device="cpu"))) as client:
            expected.append((ask(client)[0], ask(client, **scoring)[1]))
    assert len({text for text, _ in expected}) == 3
    pair = Pair.load(
        Setup(model=saved_pair[1], draft=saved_pair[3], device="cpu"), adapters=folders
    )
    with serving(pair, models=MODELS, continuous_batching=4) as client:
        assert [each["id"] for each in client.get("/v1/models").json()["data"]] == list(MODELS)
        answers = ThreadPoolExecutor(6).map(lambda name: ask(client, name)[0], [*MODELS] * 2)
        assert list(answers) == [text for text, _ in expected] * 2
        for name, (_, scores) in zip(MODELS, expected, strict=True):
            assert ask(client, name, **scoring)[1] == pytest.approx(scores, abs=1e-3)
        assert client.post("/v1/completions", json=REQUEST | {"model": "c"}).status_code == 404


def test_one_that_would_change_the_base_is_refused(saved_pair, folders, tmp_path):
    adapters = [folders[0], saved(saved_pair, tmp_path, bias="all")]
    with pytest.raises(ValueError, match="cannot share a base"):
        Pair.load(Setup(model=saved_pair[1], device="cpu"), adapters=adapters)


def test_names(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "lr=0.1").mkdir()
    assert split_adapters(["lr=0.1"]) == ("lr=0.1", {})
    assert split_adapters(["a=lr=0.1", "b.2=me/b"]) == (None, {"a": "lr=0.1", "b.2": "me/b"})
    for given, cause in ((["a=x", "y"], "need a name each"), (["a=x", "a=y"], "Two adapters")):
        with pytest.raises(ValueError, match=cause):
            split_adapters(given)


@pytest.mark.slow
def test_the_command(saved_pair, folders):
    options = f"--adapter=a={folders[0]}", f"--adapter=b={folders[1]}"
    with test_server.serving(*saved_pair, *options) as (client, _):
        names = [each.id for each in client.models.list()]
        answers = {test_server.answer(client, model=x).choices[0].message.content for x in names}
    assert names == ["tiny", "a", "b"] and len(answers) == 3
