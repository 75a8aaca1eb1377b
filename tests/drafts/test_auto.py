"""`assistant_model="auto"`, on a Hub that the tests make up."""

import gc
import json
import shutil
import weakref
from pathlib import Path

import pytest
import torch
from huggingface_hub import constants
from transformers import AutoModelForCausalLM

import hf_ahsd
from hf_ahsd.drafts.auto import candidates
from hf_ahsd.drafts.auto import chooser as choice
from hf_ahsd.drafts.auto.known import ASSISTANT, KNOWN, Family, Known
from hf_ahsd.drafts.loading import draft_for
from hf_ahsd.kernels.timings import timing
from hf_ahsd.kernels.timings.curves import PassCost
from tests import families, tiny
from tests.commands import run, write_rows
from tests.drafts.proposers.test_other_drafts import gemma4_assistant
from tests.drafts.proposers.test_other_tokenizers import BYTES, MERGED, respelled

INPUTS = tiny.pad([BYTES.encode("some text")]) | {"max_new_tokens": 24}
SIBLING = Known("hub/sibling", Family("llama", (len(BYTES),)), 100, 2, was_run=True)
GENERAL = Known("hub/general", Family("gpt2", (7,)), 100, 2)


class Hub:
    """Its models lie in `remote`, and a download copies one to the working directory."""

    def __init__(self, caplog):
        self.caplog, self.downloads, self.error = caplog, [], None

    @property
    def said(self):
        return [each.getMessage() for each in self.caplog.records if each.name == "hf_ahsd"]

    def load(self, name, *arguments, local_files_only=False):
        if name.startswith("hub/") and not Path(name).exists():
            if local_files_only:
                raise OSError("It is not in the cache.")
            assert name in self.said[-1]
            self.downloads.append(name)
            if self.error:
                raise self.error
            shutil.copytree(Path("remote", name), name)
        return draft_for(name, *arguments, local_files_only=True)


@pytest.fixture
def hub(tmp_path, monkeypatch, caplog):
    """A pass of the target takes 1, of its int8 copy 0.6, and of a billion weights 1."""
    monkeypatch.chdir(tmp_path)
    target = tiny.build(vocab_size=len(BYTES))
    for name, model, tokenizer in (
        ("target", target, BYTES),
        ("remote/hub/sibling", tiny.noised(target), BYTES),
        ("remote/hub/general", respelled(target, BYTES, MERGED), MERGED),
    ):
        model.save_pretrained(name)
        tokenizer.save_pretrained(name)

    def cost(matrices, layers, method, device):
        time = matrices[0].weights / 1e9 if len(matrices) == 1 else 1 - 0.4 * method.int8_copy
        return PassCost((1, 101), (time, 2 * time))

    monkeypatch.setattr(candidates, "typical_cost", cost)
    monkeypatch.setattr(candidates, "KNOWN", (GENERAL, SIBLING))
    monkeypatch.setattr(candidates, "GENERAL", GENERAL)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(choice, "draft_for", (hub := Hub(caplog)).load)
    return hub


@pytest.fixture
def model(hub):
    return AutoModelForCausalLM.from_pretrained("target")


def auto(model, generate=hf_ahsd.generate, **arguments):
    arguments = {"assistant_model": "auto", "return_dict_in_generate": True} | arguments
    output = generate(model, **INPUTS, **arguments)
    assert torch.equal(output.sequences, model.generate(**INPUTS))
    return output.ahsd_stats


def test_it_says_once_what_it_chose_and_before_it_downloads(hub, model, route):
    first, second = auto(model, route), auto(model, route, tokenizer=BYTES)
    assert hub.downloads == ["hub/sibling"]
    assert hub.said == [f"{first.draft_choice} It is being downloaded."]
    assert "hub/sibling, a small model of the same family" in first.draft_choice
    assert first.draft_choice == second.draft_choice == first.rows[0].to_dict()["draft_choice"]
    assert first.accepted > 5


def test_nothing_is_downloaded_or_said_without_auto(hub, model):
    assert auto(model, assistant_model=None).draft_choice is None
    assert hub.downloads == hub.said == []


def test_without_a_sibling_the_general_model_drafts_through_its_tokenizer(hub, model, monkeypatch):
    monkeypatch.setattr(candidates, "KNOWN", (GENERAL,))
    stats = auto(model)
    assert "hub/general, a small model of another family" in stats.draft_choice
    assert "have not run this draft" in stats.draft_choice
    assert stats.accepted > 10


def test_a_model_whose_tokenizer_cannot_be_found_is_asked_for_it(hub, model, monkeypatch):
    monkeypatch.setattr(candidates, "KNOWN", (GENERAL,))
    for file in Path("target").glob("tokenizer*"):
        file.unlink()
    assert "pass `tokenizer`" in auto(model).draft_choice
    assert "drafts with hub/general" in auto(model, tokenizer=BYTES).draft_choice


@pytest.mark.parametrize("way", ["argument", "environment"])
def test_offline_it_takes_what_is_on_the_machine(hub, model, route, monkeypatch, way):
    shutil.copytree("remote/hub/general", "hub/general")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", way == "environment")
    said = auto(model, route, local_files_only=way == "argument").draft_choice
    assert "passed over hub/sibling, since it is not on this machine" in said
    assert "drafts with hub/general" in said
    assert not hub.downloads


@pytest.mark.parametrize("error", [OSError("403 Forbidden"), RuntimeError("403 Forbidden")])
def test_after_failed_downloads_it_goes_on_and_does_not_try_again(hub, model, error):
    hub.error = error
    auto(model)
    said = auto(model).draft_choice
    assert "could not be loaded (403 Forbidden)" in said
    assert "drafts with self" in said
    assert hub.downloads == ["hub/sibling", "hub/general"]


def test_a_draft_that_does_not_fit_is_not_even_downloaded(hub, model, monkeypatch):
    monkeypatch.setattr(choice, "free_memory_beside", lambda _: 10**8)
    assert "hub/sibling, since it needs 0.3 GB" in auto(model).draft_choice
    assert not hub.downloads


def test_a_drafts_own_code_never_runs(hub, model):
    path = Path("remote/hub/sibling/config.json")
    own = {"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}
    path.write_text(json.dumps(json.loads(path.read_text()) | own))
    path.with_name("own.py").write_text("open('ran', 'w').close()")
    assert "passed over hub/sibling" in auto(model).draft_choice
    assert not Path("ran").exists()


def test_it_chooses_again_when_the_model_is_quantized(hub, model, monkeypatch):
    monkeypatch.setattr(candidates, "KNOWN", (SIBLING._replace(million_weights=900),))
    assert "drafts with self" in auto(model).draft_choice
    hf_ahsd.pack_weights(model, "int8")
    stats = hf_ahsd.generate_batch(model, [[3, 4]], assistant_model="auto", max_new_tokens=4)
    assert "no draft is expected to pay" in stats[0].stats.draft_choice


def test_the_choice_does_not_keep_its_model_alive(hub):
    model = AutoModelForCausalLM.from_pretrained("target")
    auto(model)
    draft = weakref.ref(choice.choose_draft(model, None, choice.DraftPreferences()).draft.model)
    del model
    gc.collect()
    assert draft() is None


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"assistant_tokenizer": MERGED}, "its own `assistant_model`"),
        ({"local_files_only": 1}, "True or"),
    ],
)
def test_bad_arguments_are_refused(hub, model, arguments, message):
    with pytest.raises(ValueError, match=message):
        auto(model, **arguments)


def test_a_head_serves_only_the_model_of_its_name():
    def names(name):
        model = tiny.build("qwen3")
        model.name_or_path = name
        return {each.name for each in candidates.list_candidates(model)}

    assert names("Qwen/Qwen3-4B") - names("Qwen/Qwen3-4B-Base") == {
        "AngelSlim/Qwen3-4B_eagle3",
        "deepseek-ai/dspark_qwen3_4b_block7",
        "z-lab/Qwen3-4B-DFlash-b16",
    }


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_a_block_head_comes_first_for_its_model(device, monkeypatch):
    shape = {"hidden_size": 2560, "intermediate_size": 9728, "num_hidden_layers": 36}
    with torch.device("meta"):
        model = tiny.build("qwen3", vocab_size=151936, **shape).bfloat16()
    model.name_or_path = "Qwen/Qwen3-4B"
    monkeypatch.setattr(candidates, "execution_device", lambda _: torch.device(device))
    assert candidates.list_candidates(model)[0].name == "deepseek-ai/dspark_qwen3_4b_block7"


def test_gemma4s_assistant_is_taken_unless_calls_share_their_passes(hub, monkeypatch):
    model = families.pair("gemma4_text")[0]
    gemma4_assistant().save_pretrained("remote/hub/assistant")
    known = Known("hub/assistant", "gemma", 10, 4, kind=ASSISTANT)
    monkeypatch.setattr(model, "name_or_path", "gemma")
    monkeypatch.setattr(candidates, "KNOWN", (known,))
    arguments = families.inputs("gemma4_text", [7]) | {"max_new_tokens": 8}
    for slots, is_taken in ((None, True), (2, False)):
        with hf_ahsd.enable(model, "auto", continuous_batching=slots or False):
            stats = model.generate(**arguments, return_dict_in_generate=True).ahsd_stats
        assert ("drafts with hub/assistant" in stats.draft_choice) == is_taken
        assert stats.draft_passes or not is_taken


def test_disturbed_timings_do_not_change_the_choice(monkeypatch):
    with torch.device("meta"):
        model = tiny.build(hidden_size=2048, intermediate_size=8192, num_hidden_layers=24)
    monkeypatch.setattr(candidates, "execution_device", lambda _: torch.device("cpu"))
    monkeypatch.setattr(timing, "measured", lambda *_, **__: pytest.fail("It has timed something."))
    assert candidates.list_candidates(model)[0].speedup > 1.15


def test_a_draft_that_was_only_half_downloaded_is_fetched(hub, model, monkeypatch):
    def load(name, *arguments, local_files_only=False):
        if local_files_only:
            raise ValueError("It has a config, and no weights.")
        return hub.load(name, *arguments)

    monkeypatch.setattr(choice, "draft_for", load)
    assert "drafts with hub/sibling" in auto(model).draft_choice


def test_the_docs_say_which_known_drafts_were_run():
    lines = (Path(__file__).parents[2] / "docs/drafts.md").read_text().splitlines()
    [line] = [each for each in lines if each.endswith("| yes |")]
    named = line.split(" | ")[1].replace(" and ", ", ").split(", ")
    assert named == [known.name.split("/")[1] for known in KNOWN if known.was_run]


@pytest.fixture
def options(hub):
    data = write_rows(Path("in.jsonl"), [{"prompt": f"Count to {n}"} for n in range(4)])
    return ["--model=target", "--max-new-tokens=12", f"--data={data}"]


def test_the_commands_take_it_and_record_the_choice(hub, options):
    assert run("generate", *options, "--draft=auto", "--output=out.jsonl") == 0
    row = json.loads(Path("out.jsonl").read_text().splitlines()[0])
    assert "hub/sibling" in row["stats"]["draft_choice"]
    assert run("eval", *options, "--draft=auto", "--compare=assisted", "--output=results") == 0
    assert run("export", "card", "--results=results") == 0
    assert "from_pretrained('hub/sibling'" in Path("card/README.md").read_text()


def test_an_evaluation_does_not_go_on_with_another_choice(hub, options, capsys):
    command = ["eval", *options, "--draft=auto", "--output=results"]
    assert run(*command) == 0
    rows = Path("results/examples.jsonl")
    rows.write_text("".join(rows.read_text().splitlines(keepends=True)[:2]))
    shutil.rmtree("hub/sibling")
    hub.error = OSError("No network")
    assert run(*command) == 2
    assert "begun with the draft hub/sibling" in capsys.readouterr().err


@pytest.mark.slow
def test_calibration_races_every_choice(hub, options):
    assert run("calibrate", *options, "--draft=auto", "--output=profile.json") == 0
    about = json.loads(Path("profile.json").read_text())["about"]
    raced = [name for name, *_ in about["ranking"]]
    assert sorted(raced) == ["hub/general", "hub/sibling", "none", "self"]
    assert about["winner"].endswith(raced[0])


def test_a_profile_brings_its_winner_but_downloads_it_only_for_auto(hub, model, capsys):
    profile = tiny.PROFILE.without_winner()
    profile.about["winner"] = "hub/general"
    profile.save("profile.json")

    def stats(**arguments):
        arguments |= {"profile": "profile.json", "return_dict_in_generate": True}
        return hf_ahsd.generate(model, **INPUTS, **arguments).ahsd_stats

    assert "may not be downloaded" in stats().draft_choice
    assert not hub.downloads
    assert "drafts with hub/general" in stats(assistant_model="auto").draft_choice
    assert stats(assistant_model=None).draft_passes == 0
    for more, is_brought in (([], True), (["--draft=none"], False)):
        assert run("generate", "--model=target", "--profile=profile.json", *more, "Hi") == 0
        assert (", 0 draft passes" not in capsys.readouterr().out) == is_brought
