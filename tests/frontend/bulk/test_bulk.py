"""`generate_batch` and the collator."""

import random

import datasets
import peft
import pytest
import torch
from torch.utils.data import DataLoader

import hf_ahsd
from hf_ahsd import AHSDConfig, LengthBucketCollator, generate_batch
from hf_ahsd.frontend.bulk.job import BatchJob, Sample
from tests import tiny

ARGUMENTS = {"max_new_tokens": 20, "eos_token_id": [5, 6, 7]}


@pytest.fixture
def prompts():
    rng = random.Random(0)
    return tiny.unpadded(tiny.batch([rng.choice([1, 4, 9, 30, 150]) for _ in range(23)]))


def solo(model, prompts, **arguments):
    return [model.generate(**tiny.pad([p]), **arguments)[0, len(p) :].tolist() for p in prompts]


@pytest.mark.parametrize(
    ("options", "arguments"),
    [
        ({"batch_size": 1}, {}),
        ({"batch_size": 4}, {"repetition_penalty": 1.3, "min_new_tokens": 4}),
        ({"batch_size": 5, "sort_by_length": False}, {"no_repeat_ngram_size": 2}),
        ({"batch_size": 64, "ahsd_config": AHSDConfig(block_buckets=False)}, {}),
    ],
)
@pytest.mark.parametrize("kind", ["llama", "gemma3_text"])
def test_results_are_solo_runs_in_input_order(kind, prompts, options, arguments):
    model = tiny.build(kind)
    results = generate_batch(
        model,
        iter(prompts),
        assistant_model=tiny.noised(model),
        **options,
        **arguments,
        **ARGUMENTS,
    )
    assert [result.tokens for result in results] == solo(model, prompts, **arguments, **ARGUMENTS)
    assert [result.stats.new_tokens for result in results] == [
        len(result.tokens) for result in results
    ]


def test_a_freed_slot_takes_the_next_prompt_at_once(model):
    def script(number, ids):  # prompt 0 runs for 12 tokens, and each other for 2
        return [5 if len(ids) == (15 if number == 0 else 5) else 8]

    with tiny.passes_of(model) as passes:
        results = generate_batch(
            model,
            [[1, 2, 3, 4]] * 7,
            batch_size=2,
            prefix_allowed_tokens_fn=script,
            num_assistant_tokens=0,
            **ARGUMENTS,
        )
    assert [len(result.tokens) for result in results] == [12] + [2] * 6
    assert [len(ids) for ids in passes] == [2] * 12


def test_a_seed_gives_each_prompt_its_own_stream(model, draft):
    def run():
        torch.manual_seed(3)
        results = generate_batch(
            model,
            [[1, 2]] * 6,
            assistant_model=draft,
            batch_size=2,
            do_sample=True,
            max_new_tokens=12,
        )
        return [tuple(result.tokens) for result in results]

    assert run() == run()
    assert len(set(run())) == 6


def test_a_row_stops_at_the_end_of_the_context():
    model = tiny.build("gpt2", max_position_embeddings=16)
    results = generate_batch(model, [[1] * 14, [2]], max_new_tokens=8)
    assert [len(result.tokens) for result in results] == [3, 8]


@pytest.mark.parametrize("arguments", [{}, {"no_repeat_ngram_size": 2}])
def test_an_unsupported_model_gets_plain_results_and_one_warning(prompts, arguments):
    model = tiny.build("openai-gpt", attention="eager")
    with pytest.warns(UserWarning, match="AHSD cannot") as caught:
        results = generate_batch(model, prompts, **arguments, **ARGUMENTS)
    assert len(caught) == 1
    assert [result.tokens for result in results] == solo(model, prompts, **arguments, **ARGUMENTS)


@pytest.mark.parametrize(
    ("prompts", "options", "message"),
    [
        (["some", "text"], {}, "Tokenize them first"),
        ([[1]], {"num_return_sequences": 2}, "needs do_sample=True"),
        ([[1]], {"batch_size": 0}, "batch_size"),
        ([[1]], {"streamer": tiny.Recorder()}, "does not take `streamer`"),
        ([[1]], {"max_new_token": 3}, "max_new_token"),
    ],
)
def test_bad_input_is_named_before_any_pass(model, prompts, options, message):
    with tiny.passes_of(model) as passes, pytest.raises(ValueError, match=message):
        generate_batch(model, prompts, **options)
    assert not passes


def test_no_prompts_give_no_results(model):
    assert generate_batch(model, []) == []


def test_the_collator_buckets_pads_and_restores(model, draft, prompts):
    dataset = datasets.Dataset.from_dict({"input_ids": prompts, "id": range(len(prompts))})
    collator = LengthBucketCollator(tiny.byte_tokenizer(), batch_size=6, max_tokens=320)
    sampler = collator.sampler(dataset)
    batches = list(DataLoader(dataset, batch_sampler=sampler, collate_fn=collator))
    assert max(len(batch["input_ids"]) for batch in batches) == 6
    assert max(batch["input_ids"].numel() for batch in batches) <= 320
    assert sum(batch["input_ids"].numel() for batch in batches) < 1.3 * sum(map(len, prompts))
    rows = [
        row
        for batch in batches
        for row in tiny.ahsd(model, draft, batch, max_new_tokens=4).sequences[:, -4:].tolist()
    ]
    assert sampler.restore(rows) == solo(model, prompts, max_new_tokens=4)
    ids = [each for batch in batches for each in batch["id"]]
    assert sampler.restore(ids) == list(range(23))
    twice = [(each, sample) for each in ids for sample in range(2)]
    assert sampler.restore(twice) == sorted(twice)
    with pytest.raises(ValueError, match="each of 23 rows"):
        sampler.restore(rows[1:])
    with pytest.raises(ValueError, match="more than max_tokens=100"):
        LengthBucketCollator(tiny.byte_tokenizer(), max_tokens=100).sampler(dataset)


@pytest.mark.parametrize(
    "arguments",
    [
        {"no_repeat_ngram_size": 1},
        {"encoder_no_repeat_ngram_size": 1},
        {"forced_bos_token_id": 0},
        {"sequence_bias": {(2, 2, 9): 0.1, (0, 9, 3): 50.0}},
    ],
)
def test_padding_reaches_no_row_on_a_chain(arguments):
    model, prompts = tiny.build("bloom", attention="eager"), [[9], [4, 5, 9], list(range(1, 13))]
    model.lm_head = torch.nn.Linear(32, tiny.VOCABULARY)
    model.lm_head.bias.data[tiny.PAD] = 0 if "forced_bos_token_id" in arguments else 9
    results = generate_batch(model, prompts, max_new_tokens=6, **arguments)
    assert [result.tokens for result in results] == solo(
        model, prompts, max_new_tokens=6, **arguments
    )


@pytest.mark.filterwarnings("ignore:AHSD cannot")
@pytest.mark.parametrize("do_sample", [False, True])
@pytest.mark.parametrize("kind", ["llama", "bloom", "openai-gpt"])
def test_the_global_generator_is_never_seeded_or_rewound(kind, do_sample):
    model, drawn = tiny.build(kind, attention="eager"), []
    model.register_forward_hook(lambda *_: drawn.append(int(torch.randint(2**60, ()))))
    job = BatchJob(model, 1, {"max_new_tokens": 8, "do_sample": do_sample})
    first, again, other = (
        [r.tokens for _, r in job.run([Sample(0, [1, 2], seed)])] for seed in (1, 1, 2)
    )
    assert len(set(drawn)) == len(drawn) > 3
    assert first == again
    assert (first != other) == do_sample


@pytest.mark.filterwarnings("ignore:AHSD cannot")
@pytest.mark.parametrize("kind", ["llama", "bloom", "openai-gpt"])
def test_a_gate_keeps_no_record_of_a_data_set(kind, prompts):
    model, gate = tiny.build(kind, attention="eager"), hf_ahsd.ConfidenceGate(0.1)
    generate_batch(model, prompts[:4], assistant_model=model, logits_processor=[gate], **ARGUMENTS)
    assert gate.confidences == gate.decisions == []


@pytest.mark.parametrize("side", ["left", "right"])
def test_padding_is_no_part_of_a_prompt(side):
    model, tokenizer = tiny.build(vocab_size=257), tiny.byte_tokenizer()
    texts = ["Hi", "A longer prompt", "Third"]
    expected = solo(model, tokenizer(texts).input_ids, max_new_tokens=6)
    padded = tokenizer(texts, padding=True, padding_side=side, return_tensors="pt")
    rows = datasets.Dataset.from_dict(dict(padded))
    for prompts in (padded, padded.input_ids, padded.input_ids.tolist(), tokenizer(texts), rows):
        results = generate_batch(model, prompts, max_new_tokens=6)
        assert [each.tokens for each in results] == expected


@pytest.mark.filterwarnings("error")
def test_adapters_over_a_base_that_was_enabled_run_quietly(model):
    prompts, names = [[3, 4, 5], [6, 7], [3, 4, 5]], ["default", "other", "__base__"]
    config = peft.LoraConfig(target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    with hf_ahsd.enable(model):
        tuned = peft.get_peft_model(model, config)
        tuned.add_adapter("other", config)
        arguments = {"max_new_tokens": 8, "progress": False}
        usual = hf_ahsd.generate_batch(tuned.eval(), prompts, **arguments)
        named = hf_ahsd.generate_batch(tuned, prompts, adapter_names=names, **arguments)
    for prompt, name, result in zip(prompts, names, named, strict=True):
        plain = tuned.generate(**tiny.pad([prompt]), adapter_names=[name], max_new_tokens=8)
        assert result.tokens == plain[0, len(prompt) :].tolist()
    assert (usual[0].tokens, usual[0].stats.fallback) == (named[0].tokens, None)
