"""A target packed to int8."""

import copy
import gc
import json
import pickle
import warnings
import weakref

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM, T5Config

import hf_ahsd
from hf_ahsd.quantize.layers import quantized_layers
from tests import tiny
from tests.commands import read_rows, run, write_rows
from tests.kernels.test_kernels import error


def packed(model):
    hf_ahsd.pack_weights(model, precision="int8")
    return model


def t5():
    shape = {"d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 1, "num_heads": 4}
    config = T5Config(vocab_size=48, decoder_start_token_id=0, **shape)
    return AutoModelForSeq2SeqLM.from_config(config).eval()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("kind", [*tiny.ARCHITECTURES, "bloom", "mamba", "t5"])
@torch.no_grad()
def test_any_architecture_keeps_its_logits(kind, dtype):
    model, inputs = (t5() if kind == "t5" else tiny.build(kind)).to(dtype), tiny.batch([9])
    inputs |= {"decoder_input_ids": inputs["input_ids"]} if kind == "t5" else {}
    expected = model(**inputs).logits
    assert error(packed(model)(**inputs).logits, expected) < 0.12
    assert len(quantized_layers(model)) >= 7
    assert model.generate(inputs["input_ids"], max_new_tokens=2).shape[1] > 2


@pytest.mark.parametrize("kind", ["llama", "qwen3", "gpt2", "gemma3_text"])
def test_exact_mode_follows_the_int8_model_and_its_cache_is_standard(kind, inputs):
    model = tiny.build(kind)
    draft = tiny.noised(model)
    first = tiny.ahsd(packed(model), draft, inputs, max_new_tokens=20)
    assert first.ahsd_stats.accepted > 0
    mask = torch.nn.functional.pad(inputs["attention_mask"], (0, 20), value=1)
    turn = {"input_ids": first.sequences, "attention_mask": mask, "max_new_tokens": 5}
    by_plain = model.generate(**turn, cache=copy.deepcopy(first["cache"]))
    ours = tiny.ahsd(model, draft, turn, cache=first["cache"]).sequences
    assert torch.equal(ours, tiny.ahsd(model, draft, turn).sequences)
    # The core keeps 16-bit keys and values, and plain decoding 32-bit ones, so near ties can part.
    for texts in (by_plain, ours):
        for prompt, text in zip(tiny.unpadded(inputs), texts.tolist(), strict=True):
            regrets = tiny.recount(model, prompt, text[-25:])
            assert max(regrets) < 0.05
            assert regrets.count(0) >= 23


@torch.no_grad()
def test_the_heads_best_tokens_keep_their_exact_scores(instruction_set):
    model = tiny.build(tie_word_embeddings=True)
    hidden = torch.randn(5, 32)
    best = model.lm_head(hidden).topk(3)
    torch.testing.assert_close(packed(model).lm_head(hidden).topk(3), best)


def test_the_old_weights_are_freed_and_nothing_pretends_otherwise(model):
    old = [weakref.ref(each.weight) for each in (model.lm_head, model.model.layers[0].mlp.up_proj)]
    handle = hf_ahsd.pack_weights(model, "int8")
    gc.collect()
    assert [each() for each in old] == [None, None]
    attempts = {
        "unpacked": handle.unpack,
        "edited": lambda: model.lm_head.weight.data.zero_(),
        "without one": handle.__enter__,
        "trained": lambda: model.train()(**tiny.batch([3])),
    }
    for action, attempt in attempts.items():
        with pytest.raises(RuntimeError, match=f"{action}.*Load the model again"):
            attempt()
    with pytest.raises(ValueError, match="precision must be"):
        hf_ahsd.pack_weights(model, "int3")


def test_an_int8_model_can_be_copied_and_packed_weights_can_become_int8(model):
    hf_ahsd.pack_weights(model.bfloat16())
    inputs = tiny.batch([5])
    expected = packed(packed(model))(**inputs).logits
    for clone in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert torch.equal(clone(**inputs).logits, expected)


def test_the_self_check_warns_only_of_a_model_that_takes_int8_badly(model, tmp_path):
    fragile = copy.deepcopy(model)
    for layer in fragile.model.layers:  # the same function, with channels that drown the others
        layer.mlp.up_proj.weight.data[::8] *= 1e4
        layer.mlp.down_proj.weight.data[:, ::8] /= 1e4
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "This model takes")
        packed(model)
    fragile.save_pretrained(tmp_path)
    with pytest.warns(UserWarning, match="takes int8 badly"):
        type(model).from_pretrained(tmp_path, quantization_config=hf_ahsd.Int8Config())
    with pytest.warns(UserWarning, match="takes int8 badly"):
        packed(fragile)


def test_a_model_is_not_packed_under_a_running_call(model, draft):
    streamer = tiny.Recorder()
    streamer.put = lambda _: packed(model)
    with pytest.raises(RuntimeError, match="is generating"):
        tiny.ahsd(model, draft, tiny.batch([4]), streamer=streamer, max_new_tokens=3)
    assert not quantized_layers(model)
    assert quantized_layers(packed(model))


@pytest.mark.usefixtures("without_core")
def test_without_the_core_an_int8_target_and_an_int8_draft_still_run(model, draft):
    config = {"draft_precision": "int8"}
    output = tiny.assert_equals_plain(
        packed(model), draft, tiny.batch([5]), config, max_new_tokens=20
    )
    assert output.ahsd_stats.accepted > 0
    assert output.ahsd_stats.kernels == "torch"


@pytest.mark.slow
def test_every_command_takes_an_int8_target(saved_pair, tmp_path):
    data = write_rows(tmp_path / "in.jsonl", [{"prompt": f"Count to {n}"} for n in range(4)])
    options = [*saved_pair, "--data", data, "--max-new-tokens=16", "--max-divergence=0"]
    int8 = [*options, "--target-precision=int8", "--output"]
    assert run("generate", *int8, tmp_path / "out.jsonl") == 0
    assert run("generate", *options, "--output", tmp_path / "out.jsonl") == 2
    assert run("calibrate", *int8, tmp_path / "profile.json") == 0
    assert run("eval", *int8, tmp_path / "alone") == 0
    assert run("eval", *options, "--compare=int8", "--output", tmp_path / "beside") == 0

    model = packed(AutoModelForCausalLM.from_pretrained(saved_pair[1]))
    chat = [{"role": "user", "content": "Count to 0"}]
    prompt = tiny.byte_tokenizer().apply_chat_template(chat, return_tensors="pt")
    tokens = model.generate(**prompt, max_new_tokens=16)[0, -16:].tolist()
    assert read_rows(tmp_path / "out.jsonl")[0]["tokens"] == tokens
    alone, beside = (
        json.loads((tmp_path / name / "results.json").read_text())["overall"]
        for name in ("alone", "beside")
    )
    # The original weights judge, so the int8 model's own greedy text shows a loss.
    assert beside["plain"]["regret"]["value"] == 0 < beside["plain int8"]["regret"]["value"]
    assert alone["ahsd 0"]["regret"]["value"] == beside["ahsd 0 int8"]["regret"]["value"]
