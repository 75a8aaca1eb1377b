"""The same promises on an accelerator."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from transformers import AutoModelForCausalLM

import hf_ahsd
from tests import tiny

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("draft_device", [tiny.DEVICE, "cpu"], ids=["beside", "on the CPU"])
@pytest.mark.parametrize("kind", tiny.ARCHITECTURES)
def test_exact_mode_equals_plain(kind, inputs, draft_device):
    model = tiny.build(kind)
    draft = tiny.noised(model).to(draft_device)
    arguments = {"max_new_tokens": 30, "repetition_penalty": 1.2, "eos_token_id": 5}
    output = tiny.assert_equals_plain(
        model.to(tiny.DEVICE), draft, tiny.on_device(inputs), **arguments
    )
    assert output.sequences.device.type == tiny.DEVICE.type


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_sampling_in_half_precision_is_reproducible(model, draft, inputs, dtype):
    def run():
        torch.manual_seed(1)
        pair = (model.to(tiny.DEVICE, dtype), draft.to(tiny.DEVICE, dtype))
        return tiny.ahsd(*pair, tiny.on_device(inputs), 0.1, do_sample=True, max_new_tokens=30)

    first = run()
    assert first.ahsd_stats.accepted > 0
    assert torch.equal(first.sequences, run().sequences)


def alone(model, prompt, **arguments):
    return model.generate(**tiny.on_device(tiny.pad([prompt])), **arguments)[0].tolist()


@pytest.mark.parametrize(
    "sharing",
    [{}, {"max_kv_memory": "1MB"}, {"continuous_batching": 3, "prefix_cache": "1MB"}],
    ids=["none", "in turns", "batched"],
)
def test_calls_from_many_threads_equal_plain(model, draft, sharing):
    model, draft = model.to(tiny.DEVICE), draft.to(tiny.DEVICE)
    inputs = [tiny.on_device(tiny.batch([length], length)) for length in range(2, 8)]
    expected = [model.generate(**each, max_new_tokens=12).tolist() for each in inputs]
    with (
        hf_ahsd.enable(model, draft, profile=tiny.PROFILE, **sharing),
        ThreadPoolExecutor(6) as pool,
    ):
        outputs = list(pool.map(lambda each: model.generate(**each, max_new_tokens=12), inputs))
    assert [each.tolist() for each in outputs] == expected


def test_a_later_call_starts_from_the_prefix_cache(model, draft):
    model, draft = model.to(tiny.DEVICE), draft.to(tiny.DEVICE)
    [first] = tiny.unpadded(tiny.batch([70]))
    expected = alone(model, second := [*first, 3, 4], max_new_tokens=9)
    with hf_ahsd.enable(model, draft, profile=tiny.PROFILE, prefix_cache="1MB") as handle:
        alone(model, first, max_new_tokens=9)
        assert alone(model, second, max_new_tokens=9) == expected
    assert handle.last_stats.prompt_tokens <= 3


def test_samples_of_one_prompt_have_the_targets_logprobs(model, draft):
    model, draft, prompt = model.to(tiny.DEVICE), draft.to(tiny.DEVICE), [5, 6, 7]
    arguments = {"do_sample": True, "top_p": 0.9, "num_return_sequences": 3, "max_new_tokens": 9}
    for result in hf_ahsd.generate_batch(
        model, [prompt], assistant_model=draft, logprobs=True, progress=False, **arguments
    ):
        with torch.no_grad():
            logits = model(**tiny.on_device(tiny.pad([prompt + result.tokens]))).logits.cpu()
        expected = logits[0, 2:-1].log_softmax(-1)[range(9), result.tokens]
        assert result.logprobs == pytest.approx(expected.tolist(), abs=1e-3)


@pytest.mark.skipif(tiny.DEVICE.type != "standin", reason="needs to see the thread's choice")
def test_the_engines_thread_has_the_models_device_as_its_current_one(model):
    chosen = set()

    def watch(ids, scores):
        chosen.add(torch.standin.chosen_device())
        return scores

    with hf_ahsd.enable(model.to(tiny.DEVICE), continuous_batching=True):
        alone(model, [1, 2], max_new_tokens=3, logits_processor=[watch])
    assert chosen == {model.device}


SCHEMA = {"type": "object", "properties": {"sure": {"type": "boolean"}}, "required": ["sure"]}
SCHEMA["additionalProperties"] = False


def test_a_schema_is_followed():
    pytest.importorskip("xgrammar")
    model, tokenizer = tiny.build(vocab_size=257), tiny.byte_tokenizer()
    draft, inputs = tiny.noised(model).to(tiny.DEVICE), tiny.on_device(tiny.batch([4, 2]))
    arguments = {"json_schema": SCHEMA, "tokenizer": tokenizer, "max_new_tokens": 30}
    output = tiny.ahsd(model.to(tiny.DEVICE), draft, inputs, **arguments)
    texts = tokenizer.batch_decode(output.sequences[:, 4:], skip_special_tokens=True)
    assert [type(json.loads(text)["sure"]) for text in texts] == [bool, bool]


@pytest.mark.filterwarnings("ignore:.*floats")
@pytest.mark.parametrize("precision", ["int8", "int4"])
def test_a_quantized_folder_runs(model, draft, inputs, precision, tmp_path):
    model.save_pretrained(tmp_path / "floats")
    config = hf_ahsd.Int8Config() if precision == "int8" else tiny.int4_config()
    on_cpu = AutoModelForCausalLM.from_pretrained(tmp_path / "floats", quantization_config=config)
    on_cpu.save_pretrained(tmp_path / precision)
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path / precision, device_map=tiny.DEVICE)
    with torch.no_grad():
        logits, expected = loaded(**tiny.on_device(inputs)).logits[:, -1], on_cpu(**inputs).logits
    assert (logits.cpu() - expected[:, -1]).norm() < 0.1 * expected[:, -1].norm()
    tiny.assert_equals_plain(
        loaded, draft.to(tiny.DEVICE), tiny.on_device(inputs), max_new_tokens=9
    )


def test_the_server_answers_many_clients_as_it_answers_one(saved_pair):
    in_process = pytest.importorskip("tests.server.in_process")
    pair = in_process.load_pair(saved_pair)
    pair.model.to(tiny.DEVICE), pair.draft.to(tiny.DEVICE)
    answer = {"type": "json_schema", "json_schema": {"name": "answer", "schema": SCHEMA}}
    extras = [{}, {"logprobs": True}, {"response_format": answer}, {"temperature": 1, "seed": 1}]

    def ask(extra):
        request = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 16}
        reply = client.post("/v1/chat/completions", json=request | {"temperature": 0} | extra)
        return reply.raise_for_status().json()["choices"][0]["message"]

    with in_process.serving(pair) as client, ThreadPoolExecutor(4) as pool:
        assert list(pool.map(ask, extras)) == list(map(ask, extras))


@pytest.mark.skipif(tiny.DEVICE.type != "cuda", reason="needs a CUDA device")
def test_cuda_graphs_guess_as_well_as_uncompiled_passes(model, draft):
    call = model.to(tiny.DEVICE), draft.to(tiny.DEVICE), tiny.on_device(tiny.batch([6]))
    config = {"adaptive_blocks": False, "lookup": False}
    uncompiled, compiled, again = (
        tiny.ahsd(*call, 0, config, compile=flag, num_assistant_tokens=2, max_new_tokens=200)
        for flag in (False, True, True)
    )
    assert again.ahsd_stats.compiled
    assert uncompiled.sequences.tolist() == compiled.sequences.tolist() == again.sequences.tolist()
    assert compiled.ahsd_stats.accepted == pytest.approx(uncompiled.ahsd_stats.accepted, rel=0.05)
    assert not torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]


@pytest.mark.skipif(tiny.DEVICE.type != "cuda", reason="needs a CUDA device")
def test_flash_attention_runs_natively(inputs):
    pytest.importorskip("flash_attn")
    model = tiny.build(hidden_size=128).to(tiny.DEVICE, torch.float16)
    model.set_attn_implementation("flash_attention_2")
    output = tiny.ahsd(model, model, tiny.on_device(inputs), max_new_tokens=30)
    assert output.ahsd_stats.acceptance_rate > 0.9
