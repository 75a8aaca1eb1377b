"""A few checks on small real models."""

import pytest
import torch
from transformers import (
    AutoModelForCausalLM,
    AutoModelForSeq2SeqLM,
    AutoModelForSpeechSeq2Seq,
    AutoProcessor,
    AutoTokenizer,
    pipeline,
)

import hf_ahsd
from tests import tiny
from tests.commands import write_rows

pytestmark = pytest.mark.slow

GPT2, DISTILGPT2 = "openai-community/gpt2", "distilbert/distilgpt2"
SMOL = "HuggingFaceTB/SmolLM2-{}-Instruct"
TEXTS = ["The history of the Roman Empire", "def add(a, b):", "Q: Why is the sky blue?\nA:"]
# distilgpt2 costs nearly as much as gpt2, so the cost model would hardly use it.
ALWAYS_DRAFT = {"ahsd_config": hf_ahsd.AHSDConfig(adaptive_blocks=False), "num_assistant_tokens": 3}
TWELVE_TOKENS = {"min_new_tokens": 12, "max_new_tokens": 12}


def load(name):
    return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)


@pytest.fixture(scope="module")
def gpt2():
    tokenizer = AutoTokenizer.from_pretrained(GPT2, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    return load(GPT2), load(DISTILGPT2), tokenizer


@pytest.mark.parametrize(
    ("route", "texts"), [("folder", TEXTS[:1]), ("enable", TEXTS)], indirect=["route"]
)
def test_gpt2_with_distilgpt2_equals_plain(route, gpt2, texts):
    model, draft, tokenizer = gpt2
    arguments = {**tokenizer(texts, return_tensors="pt", padding=True), "max_new_tokens": 16}
    plain = model.generate(**arguments)
    arguments |= {"assistant_model": draft, "max_divergence": 0, "return_dict_in_generate": True}
    default, drafted = route(model, **arguments), route(model, **arguments, **ALWAYS_DRAFT)
    assert torch.equal(default.sequences, plain)
    assert torch.equal(drafted.sequences, plain)
    assert drafted.ahsd_stats.accepted > 0


def test_a_pipeline_with_its_own_draft(gpt2):
    model, draft, tokenizer = gpt2
    arguments = {"max_new_tokens": 8, "do_sample": False, "batch_size": 3}
    plain = pipeline("text-generation", model=model, tokenizer=tokenizer)(TEXTS, **arguments)
    assisted = pipeline("text-generation", model=model, tokenizer=tokenizer, assistant_model=draft)
    with hf_ahsd.enable(model, max_divergence=0, **ALWAYS_DRAFT):
        assert assisted(TEXTS, **arguments) == plain


@pytest.mark.parametrize("batch_size", [1, 4])
def test_lm_evaluation_harness_gives_plain_strings(gpt2, tmp_path, batch_size):
    from lm_eval import evaluate
    from lm_eval.api.task import ConfigurableTask
    from lm_eval.models.huggingface import HFLM

    model, draft, tokenizer = gpt2
    data = write_rows(
        tmp_path / "task.jsonl", [{"q": text, "a": "x"} for text in [*TEXTS, "One, two,"]]
    )
    config = {
        "task": "local",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(data)}, "cache_dir": str(tmp_path)},
        "test_split": "test",
        "output_type": "generate_until",
        "doc_to_text": "q",
        "doc_to_target": "a",
        "generation_kwargs": {"until": [".", " five"], "max_gen_toks": 12, "do_sample": False},
        "metric_list": [{"metric": "exact_match", "aggregation": "mean", "higher_is_better": True}],
    }

    def strings():
        harness = HFLM(pretrained=model, tokenizer=tokenizer, batch_size=batch_size)
        results = evaluate(harness, {"local": ConfigurableTask(config=config)}, bootstrap_iters=0)
        return [sample["resps"][0][0] for sample in results["samples"]["local"]]

    plain = strings()
    with hf_ahsd.enable(model, draft, max_divergence=0, **ALWAYS_DRAFT):
        with tiny.passes_of(draft) as drafted:
            assert strings() == plain
    assert drafted
    assert any(plain)


def test_the_int8_copy_of_a_real_draft_keeps_its_choices():
    model, tokenizer = load(SMOL.format("135M")), AutoTokenizer.from_pretrained(SMOL.format("135M"))
    chat = [{"role": "user", "content": "Explain how rain forms."}]
    inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    # Fixed blocks, so that no timing of this machine decides whether the draft runs.
    config, draft = {"adaptive_blocks": False, "draft_precision": "int8"}, load(SMOL.format("135M"))
    output = tiny.assert_equals_plain(
        model, draft, inputs, config, max_new_tokens=40, num_assistant_tokens=4
    )
    assert output.ahsd_stats.accepted > 4 * output.ahsd_stats.corrected


def assert_native(route, model, draft, plain_arguments, **arguments):
    """A fallback would warn, which is an error here."""
    plain, arguments = model.generate(**plain_arguments), arguments | ALWAYS_DRAFT
    arguments |= {**plain_arguments, "assistant_model": draft, "max_divergence": 0}
    route(model, **arguments)  # the first call may try the model out
    passes = []
    with model.get_output_embeddings().register_forward_hook(lambda *_: passes.append(True)):
        ours = route(model, **arguments)
    assert torch.equal(ours, plain)
    assert 0 < len(passes) < plain_arguments["min_new_tokens"]


@pytest.mark.parametrize("route", ["enable"], indirect=True)
def test_t5_equals_plain(route):
    name = "google-t5/t5-small"
    model, draft = (AutoModelForSeq2SeqLM.from_pretrained(name) for _ in range(2))
    inputs = AutoTokenizer.from_pretrained(name)(
        "translate English to German: Good day.", return_tensors="pt"
    )
    assert_native(route, model, draft, {**inputs, **TWELVE_TOKENS})


def test_whisper_equals_plain(route):
    name = "openai/whisper-tiny"
    model, draft = (AutoModelForSpeechSeq2Seq.from_pretrained(name) for _ in range(2))
    tone = torch.sin(torch.arange(16000) * 0.1).numpy()
    inputs = AutoProcessor.from_pretrained(name)(tone, sampling_rate=16000, return_tensors="pt")
    assert_native(route, model, draft, {**inputs, **TWELVE_TOKENS, "language": "en"})


@pytest.mark.parametrize("route", ["folder"], indirect=True)
def test_a_draft_with_another_tokenizer_equals_plain(route, gpt2):
    model, _, tokenizer = gpt2
    name = SMOL.format("135M")
    arguments = {**tokenizer(TEXTS[0], return_tensors="pt"), **TWELVE_TOKENS}
    tokenizers = {
        "tokenizer": tokenizer,
        "assistant_tokenizer": AutoTokenizer.from_pretrained(name),
    }
    assert_native(route, model, load(name), arguments, **tokenizers)


@pytest.mark.long
def test_a_real_pair_stays_inside_its_budget_and_uses_it():
    model, draft = load(SMOL.format("360M")), load(SMOL.format("135M"))
    tokenizer = AutoTokenizer.from_pretrained(SMOL.format("360M"))
    topics = "volcanoes inflation chess vaccines jazz recursion trade bread tides bees".split()
    chats = [[{"role": "user", "content": f"Write a long essay on {each}."}] for each in topics]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
    per_pass = {}
    for budget in (0, 0.02, 0.1):
        arguments = {"assistant_model": draft, "max_divergence": budget, "max_new_tokens": 110}
        results = hf_ahsd.generate_batch(model, prompts, batch_size=5, progress=False, **arguments)
        passes = sum(result.stats.target_passes for result in results)
        regrets = [
            regret
            for prompt, result in zip(prompts, results, strict=True)
            for regret in tiny.recount(model, prompt, result.tokens)
        ]
        divergence = sum(regret > 0 for regret in regrets) / len(regrets)
        per_pass[budget] = len(regrets) / passes
        print(
            f"{budget}: {len(regrets)} tokens, {divergence:.2%} diverged, "
            f"regret {sum(regrets) / len(regrets):.4f}, {per_pass[budget]:.2f} tokens a pass"
        )
        assert len(regrets) >= 1000
        assert divergence <= budget
        assert (divergence > 0) == (budget > 0)
    assert per_pass[0.1] > per_pass[0]
