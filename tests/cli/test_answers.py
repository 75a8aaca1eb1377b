"""The commands' answers are the model's own: whole, and sampled and prompted as was asked."""

from pathlib import Path

import peft
import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from hf_ahsd.io.loading.pair import Pair
from hf_ahsd.io.loading.setup import Setup
from tests import tiny
from tests.commands import read_rows, run, write_rows


@pytest.fixture
def answers(saved_pair, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def generate(prompts, *options, status=0):
        output = Path(f"{len(list(tmp_path.iterdir()))}.jsonl")
        data = write_rows(Path("in.jsonl"), [{"prompt": each} for each in prompts])
        command = ["generate", *saved_pair[:2], "--data", data, "--output", output]
        assert run(*command, "--max-new-tokens=8", *options) == status
        return read_rows(output)

    return generate


def test_a_stop_string_does_not_match_into_the_prompt(answers):
    rows = answers([f"Dear {n}" for n in range(20)], "--no-chat-template")
    row = next(each for each in rows if each["text"][0].isascii())
    stop = row["prompt"][-1] + row["text"][0]
    [again] = answers([row["prompt"]], "--no-chat-template", f"--stop={stop}")
    assert again["tokens"] == row["tokens"]


def test_a_continuation_keeps_its_first_space():
    core = Tokenizer(models.WordLevel({"<unk>": 0, "\u2581Dear": 1, "\u2581Sir": 2}, "<unk>"))
    core.pre_tokenizer, core.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    tokenizer, model = PreTrainedTokenizerFast(tokenizer_object=core), tiny.build()
    assert Pair.load(Setup(model=model, tokenizer=tokenizer)).decode([1], [2]) == " Sir"


@pytest.mark.parametrize(("options", "is_cut"), [([], False), (["--top-k=50"], True)])
def test_samples_are_cut_only_where_that_is_asked_for(answers, options, is_cut):
    rows = answers(["Hi"], "--temperature=50", "-n=150", "--max-new-tokens=1", *options)
    assert (len({row["tokens"][0] for row in rows}) <= 50) == is_cut


def test_cut_answers_and_failed_runs_say_so(answers, capsys):
    [cut, failed] = answers(["Hi", " "], status=1)
    assert (cut["finish_reason"], failed["finish_reason"]) == ("length", None)
    assert "1 were cut off" in capsys.readouterr().err
    stop = next(each for each in cut["text"] if each.isascii())
    assert answers(["Hi"], f"--stop={stop}")[0]["finish_reason"] == "stop"
    assert answers([" "], status=1)[0]["error"] == "the prompt is empty"


@pytest.mark.parametrize("precision", [None, "int8"])
def test_an_adapter_brings_its_template_and_its_tokens(saved_pair, tmp_path, precision):
    base, tokenizer = Pair.load(Setup(model=saved_pair[1])).model, tiny.byte_tokenizer()
    tokenizer.add_special_tokens({"eos_token": "<turn>"})
    tokenizer.chat_template = "{{ messages[-1].content }}<turn>"
    base.resize_token_embeddings(len(tokenizer))
    tuned = peft.get_peft_model(base, peft.LoraConfig(task_type="CAUSAL_LM"))
    tuned.save_pretrained(tmp_path, save_embedding_layers=True)
    tokenizer.save_pretrained(tmp_path)

    pair = Pair.load(Setup(model=saved_pair[1], adapter=tmp_path, target_precision=precision))
    prompt = pair.encode("Hi")
    assert prompt[-1] == 257
    assert 257 in pair.end_tokens
    ours, theirs = (each(**tiny.pad([prompt])).logits for each in (pair.model, tuned))
    assert (ours - theirs).norm() <= (0.1 if precision else 1e-5) * theirs.norm()
