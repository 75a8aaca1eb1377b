"""Every family runs natively: exact at budget 0, within the bound above it, and in fewer passes."""

import copy
from pathlib import Path

import pytest
import torch
from transformers import DynamicCache

import hf_ahsd
from hf_ahsd.executor.prompt import prepare_prompt
from hf_ahsd.executor.runners.base import ForwardRequest, NewRow
from hf_ahsd.executor.runners.chain import ChainRunner
from hf_ahsd.executor.runners.prefill import PrefillRunner
from hf_ahsd.executor.runners.slots import SlotRunner
from hf_ahsd.frontend import call
from tests import families, tiny

TOKENS = 24
every_family = pytest.mark.parametrize("name", families.FAMILIES)
one_of_each_kind = pytest.mark.parametrize("name", ["qwen3_5_text", "llama4_text", "t5", "gemma4"])


def assert_equals_plain(model, draft, inputs, **arguments):
    arguments = {"max_new_tokens": TOKENS, "output_logits": True} | arguments
    ours = tiny.ahsd(model, draft, inputs, **arguments)
    plain = model.generate(**inputs, **arguments, return_dict_in_generate=True)
    assert ours.sequences.tolist() == plain.sequences.tolist()
    assert ours.keys() == plain.keys()
    torch.testing.assert_close(ours.logits, plain.logits, atol=2e-3, rtol=1e-3)
    return ours.ahsd_stats


@torch.no_grad()
def wrong_tokens(model, inputs, sequences, count):
    """Whether each of the last tokens of the first row differs from plain's choice there."""
    tokens, start = sequences[0, -count:].tolist(), sequences.shape[1] - count
    replay = model.generate(
        **inputs,
        max_new_tokens=count,
        prefix_allowed_tokens_fn=lambda _, ids: [tokens[len(ids) - start]],
        output_logits=True,
        return_dict_in_generate=True,
    )
    return [
        int(each[0].argmax()) != token for each, token in zip(replay.logits, tokens, strict=True)
    ]


def test_the_compatibility_page_lists_these_families():
    assert families.table() in (Path(__file__).parents[3] / "docs/compatibility.md").read_text()


@every_family
def test_exact_on_its_adapter_in_fewer_passes(name, monkeypatch):
    routes, choose = [], call.plan_execution
    monkeypatch.setattr(call, "plan_execution", lambda *a: routes.append(choose(*a)) or routes[-1])
    stats = assert_equals_plain(*families.pair(name), families.inputs(name, [7]))
    assert stats.target_passes < TOKENS
    assert routes[0].target.endswith(families.FAMILIES[name].runner)
    assert assert_equals_plain(*families.pair(name), families.inputs(name, [9, 2, 5])).accepted > 0


@pytest.mark.slow
@every_family
def test_the_bound_holds_at_every_prefix(name):
    model, draft = families.pair(name, noise=0.2)
    inputs, config = families.inputs(name, [7]), {"fixed_threshold": 0.0}
    output = tiny.ahsd(model, draft, inputs, 0.1, config, max_new_tokens=TOKENS, max_regret=9)
    wrong = wrong_tokens(model, inputs, output.sequences, TOKENS)
    assert output.ahsd_stats.bypassed > 0
    assert wrong == [entry.divergence == 1 for entry in output.ahsd_stats.trace]
    assert all(sum(wrong[:n]) <= 0.1 * n + 2 for n in range(1, TOKENS + 1))


@pytest.mark.parametrize("name", families.MULTIMODAL)
def test_images(name):
    model, draft = families.pair(name)
    assert assert_equals_plain(model, draft, families.with_images(name, [6])).target_passes < TOKENS
    stats = assert_equals_plain(model, draft, families.with_images(name, [6, 3]))
    assert stats.accepted > 0 and stats.core_unused is None


@pytest.mark.parametrize("name", ["qwen3_5", "lfm2", "gpt_oss", "gemma4", "qwen2_5_vl"])
def test_the_cores_families_run_without_it_too(name, without_core):
    inputs = families.with_images if name in families.MULTIMODAL else families.inputs
    stats = assert_equals_plain(*families.pair(name), inputs(name, [9, 3]))
    assert stats.accepted > 0 and "turned off" in stats.core_unused


@pytest.mark.parametrize("name", families.MULTIMODAL)
def test_the_core_reads_embedded_images_unless_the_tower_does_more_with_them(name, monkeypatch):
    resumed, resume = [], SlotRunner.resume
    monkeypatch.setattr(SlotRunner, "resume", lambda *a: resumed.append(resume(*a)))
    assert_equals_plain(families.pair(name)[0], None, families.with_images(name, [6, 3]))
    assert bool(resumed) == (
        name in ("gemma3", "gemma4_large", "gemma4_unified", "qwen3_vl", "qwen3_vl_moe")
    )


@pytest.mark.parametrize("name", ["llava", "gemma4_large"])
def test_equal_tokens_with_other_images_share_nothing(name):
    model, draft = families.pair(name)
    inputs = families.with_images(name, [30, 30])
    inputs["input_ids"][1] = inputs["input_ids"][0]
    calls = [{"input_ids": inputs["input_ids"][:1, :28]}, inputs] * 2
    arguments = {"max_new_tokens": 8, "output_logits": True, "return_dict_in_generate": True}
    with hf_ahsd.enable(model, draft, prefix_cache="1MB") as handle:
        ours = [model.generate(**each, **arguments) for each in calls]
    assert handle.last_stats.accepted > 0
    for output, each in zip(ours, calls, strict=True):
        plain = model.generate(**each, **arguments)
        assert torch.equal(output.sequences, plain.sequences)
        torch.testing.assert_close(output.logits, plain.logits, rtol=0, atol=1e-4)
    assert not torch.allclose(*ours[1].logits[0], rtol=0, atol=1e-3)


def test_each_axis_of_a_position_goes_on_by_itself():
    model, inputs = families.pair("qwen3_vl")[0], families.inputs("qwen3_vl", [6])
    positions = torch.arange(6) * torch.tensor([1, 1, 3, 7]).view(4, 1, 1)
    assert assert_equals_plain(model, None, inputs | {"position_ids": positions}).core_forward


@pytest.mark.parametrize("name", ["llava", "qwen3_5"])
def test_a_text_only_draft_is_spared_the_placeholders(name):
    model, draft = families.pair(name)[0], tiny.build("gpt2")
    with tiny.passes_of(draft) as passes:
        assert_equals_plain(model, draft, families.with_images(name, [6]))
    assert passes[0][0, :7].tolist().count(families.IMAGE) == 0


@pytest.mark.parametrize("name", ["t5", "qwen2_5_vl"])
def test_several_samples_of_each_prompt(name):
    inputs = (families.inputs if name == "t5" else families.with_images)(name, [6, 3])
    arguments = {"do_sample": True, "top_k": 1, "num_return_sequences": 2}
    assert assert_equals_plain(*families.pair(name), inputs, **arguments).accepted > 0


@one_of_each_kind
def test_rows_that_end_early_have_plains_logits(name):
    model, draft = families.pair(name)
    inputs = families.inputs(name, [9, 2, 5])
    end = int(model.generate(**inputs, max_new_tokens=4)[1, -1])
    stats = assert_equals_plain(model, draft, inputs, eos_token_id=end)
    assert len({row.new_tokens for row in stats.rows}) > 1


@pytest.mark.parametrize("name", ["qwen3_5_text", "mamba2", "llama4_text", "gemma4"])
@pytest.mark.parametrize("lengths", [[7], [9, 2]], ids=["one", "ragged"])
def test_a_chat_passes_its_cache_back(name, lengths):
    model, draft = families.pair(name)
    inputs = families.inputs(name, lengths)
    stop = [lambda ids, scores, **_: torch.tensor([ids.shape[1] >= max(lengths) + 9] * len(ids))]
    cache = {"cache": DynamicCache(config=model.config.get_text_config())}
    first = tiny.ahsd(model, draft, inputs, max_new_tokens=TOKENS, stopping_criteria=stop, **cache)
    ids = torch.nn.functional.pad(first.sequences, (0, 1), value=7)
    mask = torch.nn.functional.pad(inputs["attention_mask"], (0, 10), value=1)
    turn = {"input_ids": ids, "attention_mask": mask, "max_new_tokens": 8}
    expected = model.generate(**turn)
    assert torch.equal(model.generate(**turn, **copy.deepcopy(cache)), expected)
    ours = hf_ahsd.generate(model, **turn, **cache, assistant_model=draft, max_divergence=0)
    assert torch.equal(ours, expected)


@one_of_each_kind
def test_bulk_runs_give_each_prompt_its_own_result(name):
    model, draft = families.pair(name)
    prompts = tiny.unpadded(families.inputs(name, [3, 9, 5, 2, 7]))
    arguments = {"assistant_model": draft, "max_divergence": 0, "max_new_tokens": 8}
    results = hf_ahsd.generate_batch(model, prompts, batch_size=2, progress=False, **arguments)
    for prompt, result in zip(prompts, results, strict=True):
        assert (
            result.tokens == model.generate(**tiny.pad([prompt]), max_new_tokens=8)[0, -8:].tolist()
        )
    assert sum(result.stats.accepted for result in results) > 0


@pytest.mark.parametrize("name", ["mamba2", "bart", "whisper", "gemma3"])
def test_the_int8_copy_drafts(name):
    inputs = (families.with_images if name == "gemma3" else families.inputs)(name, [6, 3])
    assert assert_equals_plain(families.pair(name)[0], "self", inputs).accepted > 0


def test_a_recurrent_draft_catches_up_in_pieces():
    model, _ = families.pair("mamba")
    draft, widths = copy.deepcopy(model), []
    draft.register_forward_pre_hook(
        lambda _, args, kwargs: widths.append(kwargs["input_ids"].shape[1]), with_kwargs=True
    )
    prompt = prepare_prompt(draft, input_ids=torch.tensor([[3, 4]]))
    runner = PrefillRunner(ChainRunner(), lambda _: prompt)
    runner.admit([NewRow(0, [3, 4])])
    text = [3, 4, *range(5, 45)]
    with torch.no_grad():
        [logits] = runner.forward([ForwardRequest(0, text)])
        torch.testing.assert_close(
            logits[0], model(torch.tensor([text])).logits[0, -1], atol=1e-3, rtol=1e-3
        )
    assert widths == [2, 16, 16, 8]


def test_lookup_copies_from_the_encoders_text():
    model, inputs = families.pair("bart")[0], tiny.pad([list(range(3, 30))])
    copying = {"prefix_allowed_tokens_fn": lambda _, ids: [2 + len(ids)]}
    assert assert_equals_plain(model, None, inputs, **copying).target_passes < TOKENS / 2


@pytest.mark.parametrize("kind", ["llama", "bloom"])
def test_embeddings_as_input(kind, inputs):
    model = tiny.build(kind, attention="eager")
    inputs["inputs_embeds"] = model.get_input_embeddings()(inputs.pop("input_ids")).detach()
    assert assert_equals_plain(model, tiny.noised(model, 0.03), inputs).target_passes < TOKENS


@pytest.mark.parametrize(
    "unusual",
    [
        {"token_type_ids": torch.tensor([[0, 0, 3, 3, 1], [0, 0, 0, 3, 2]])},
        {"position_ids": torch.tensor([[0, 1, 7, 8, 9], [0, 0, 0, 4, 5]])},
        {"attention_mask": torch.tensor([[1, 1, 1, 1, 1], [1, 1, 1, 0, 0]])},
    ],
    ids=["token types", "shifted positions", "right padding"],
)
def test_unusual_inputs(unusual):
    model = tiny.build("gpt2")
    assert_equals_plain(model, tiny.noised(model), tiny.batch([5, 2]) | unusual)


def test_a_generate_that_hands_its_arguments_on_is_native(model, inputs):
    class Reversing(type(model)):
        def generate(self, **arguments):
            return super().generate(**arguments).flip(1)

    own = Reversing(model.config).eval()
    with hf_ahsd.enable(own, own, max_divergence=0) as handle:
        ours = own.generate(**inputs, max_new_tokens=9)
    assert torch.equal(ours, own.generate(**inputs, max_new_tokens=9))
    assert handle.last_stats.accepted > 0


@pytest.mark.usefixtures("without_core")
def test_a_config_that_still_asks_for_the_routers_loss_runs_natively():
    model, inputs = tiny.build("mixtral"), tiny.batch([5, 3])
    expected = model.generate(**inputs, max_new_tokens=9)
    model.config.output_router_logits = True
    ours = tiny.ahsd(model, tiny.noised(model), inputs, max_new_tokens=9)
    assert (ours.ahsd_stats.fallback, ours.sequences.tolist()) == (None, expected.tolist())
