"""What the user gave is used whole, or the command stops: options, messages, adapters and files."""

import json
import shutil
from pathlib import Path

import mistral_common
import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from hf_ahsd.cli.options import build_parser
from hf_ahsd.io.loading.pair import Pair, tokenizer_of
from hf_ahsd.io.loading.prompting import Prompting
from hf_ahsd.io.loading.setup import Setup
from tests import families, tiny
from tests.commands import read_rows, run, write_rows
from tests.kernels.test_kernels import error
from tests.quantize.test_checkpoint import logits
from tests.server.scripted import tokenizer_with

GENERATE = ["generate", "--model=model", "--data=in.jsonl", "--max-new-tokens=12"]
LORA = {"target_modules": ["q_proj", "down_proj"], "init_lora_weights": False}


@pytest.fixture(autouse=True)
def _in_a_folder(saved_pair, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(saved_pair[1], "model")
    write_rows(Path("in.jsonl"), [{"prompt": "Hi"}])


@pytest.mark.parametrize("option", ["--tokenizer", "--model", "--draft", "--system", "--port"])
def test_an_option_with_one_value_cannot_be_given_twice(option, capsys):
    with pytest.raises(SystemExit, match="2"):
        build_parser().parse_args(["serve", option, "1", option, "2", "--model=1"])
    assert f"{option}: takes one value" in capsys.readouterr().err


def test_only_the_server_takes_several_adapters():
    with pytest.raises(SystemExit, match="2"):
        build_parser().parse_args([*GENERATE, "--adapter=a", "--adapter=b"])


def test_an_option_with_a_list_adds_up():
    options = build_parser().parse_args([*GENERATE, "--keep-columns=a,b", "--keep-columns=c"])
    assert options.keep_columns == ["a", "b", "c"]


def test_the_usual_spellings_of_roles_are_read_and_any_other_is_an_error():
    Path("model/chat_template.jinja").write_text(
        "{% for m in messages if m.role in ('system', 'user', 'assistant') %}"
        "{{ m.role }}: {{ m.content }} {% endfor %}"
    )

    def chat(*roles):
        return {"messages": [{"role": role, "content": f"{n}"} for n, role in enumerate(roles)]}

    rows = [chat("system", "user"), chat("developer", "User", "Assistant")]
    write_rows(Path("in.jsonl"), [*rows, chat("narrator", "user"), chat("tool", "user")])
    assert run(*GENERATE, "--output=out.jsonl") == 1
    usual, spelled, unknown, dropped = read_rows(Path("out.jsonl"))
    assert (spelled["prompt"], spelled["tokens"]) == (usual["prompt"], usual["tokens"])
    assert "'narrator'" in unknown["error"] and "leave out message 1" in dropped["error"]


@pytest.mark.parametrize("named_by", ["the tokenizer", "the template"])
def test_an_answer_ends_with_its_turn_though_the_config_names_only_the_end_of_text(named_by):
    template = "{% for m in messages %}{{ m.content }}<|end|>{% endfor %}"
    tokenizer = tokenizer_with(["<|end|>"], template)
    if named_by == "the tokenizer":
        tokenizer.eos_token = "<|end|>"
    model = tiny.build(vocab_size=len(tokenizer), eos_token_id=tiny.PAD)
    prompt = torch.tensor([tokenizer.encode("Hi<|end|>")])
    third = model.generate(prompt, max_new_tokens=3)[0, -1]
    model.lm_head.weight.data[-1] = 1.01 * model.lm_head.weight[third]
    for each in (model, tokenizer):
        each.save_pretrained("model")
    assert run(*GENERATE, "--output=out.jsonl") == run("eval", *GENERATE[1:], "--output=e") == 0
    [answer], [entry] = read_rows(Path("out.jsonl")), read_rows(Path("e/examples.jsonl"))
    for each in (answer, *entry["outputs"].values()):
        assert each["tokens"].index(len(tokenizer) - 1) == len(each["tokens"]) - 1 < 3


@pytest.mark.slow
def test_a_mistral_folder_keeps_its_chat_template():
    Path("mistral").mkdir()
    tiny.build("mistral").config.save_pretrained("mistral")
    tekken = min(Path(mistral_common.__file__).with_name("data").glob("tekken*.json"))
    shutil.copy(tekken, "mistral/tekken.json")
    tokenizer = tokenizer_of(setup := Setup(model="mistral"))
    prompt = Prompting(tokenizer, setup, context=100).encode("Hi")
    assert tokenizer.decode(prompt) == "<s>[INST]Hi[/INST]"


def test_an_adapter_that_was_trained_through_the_multimodal_class_is_applied():
    text_config = families.FAMILIES["qwen3_5"].settings["text_config"] | {"vocab_size": 257}
    (model := families.build("qwen3_5", text_config=text_config)).save_pretrained("model")
    plain = logits(model)
    (tuned := peft.get_peft_model(model, peft.LoraConfig(**LORA))).save_pretrained("adapter")
    loaded = Pair.load(Setup(model="model", adapter="adapter")).model
    assert error(logits(loaded), logits(tuned)) < 1e-4 and error(logits(loaded), plain) > 0.15


@pytest.mark.parametrize("command", [GENERATE, ["quantize", "--model=model"]])
def test_an_adapter_with_a_weight_that_reaches_no_layer_stops_the_command(command, capsys):
    model = AutoModelForCausalLM.from_pretrained("model")
    peft.get_peft_model(model, peft.LoraConfig(**LORA)).save_pretrained("adapter")
    weights = load_file(file := "adapter/adapter_model.safetensors")
    save_file({k.replace("layers.1", "layers.7"): v.clone() for k, v in weights.items()}, file)
    assert run(*command, "--adapter=adapter", "--output=out.jsonl") == 2
    assert "The adapter adapter does not fit" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["tokenizer_config.json", "generation_config.json"])
def test_an_empty_file_is_named(name, capsys):
    Path("model", name).write_text("")
    assert run(*GENERATE, "--output=out.jsonl") == 2
    assert f"{name} is damaged or empty" in capsys.readouterr().err


def test_a_checkpoint_that_lacks_a_tensor_is_refused(capsys):
    config = json.loads((path := Path("model/config.json")).read_text())
    path.write_text(json.dumps(config | {"num_hidden_layers": 3}))
    assert run(*GENERATE, "--output=out.jsonl") == 2
    assert "lacks the tensor model.layers.2" in capsys.readouterr().err
