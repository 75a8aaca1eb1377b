"""Block heads on every route, and how they are told from other drafts."""

import json
import random
import shutil
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

import hf_ahsd
from hf_ahsd.drafts.proposers.block_head import BlockProposer
from hf_ahsd.executor.profile import Profile
from hf_ahsd.io.loading.pair import Pair
from hf_ahsd.io.loading.setup import Setup
from hf_ahsd.kernels.timings.curves import Costs, PassCost
from tests import families, tiny
from tests.drafts.heads.routes import check_grammars_and_commands
from tests.drafts.proposers.test_other_drafts import gemma4_assistant
from tests.engine.accept import test_sampling as sampling
from tests.server.in_process import serving
from tests.test_differential import draw_arguments, draw_lengths, model_of

ALONE = {"lookup": False}
KINDS = ["zlab-dflash", "zlab-dflash2", "speculators-dspark", "deepspec-dspark-gemma4"]


@pytest.fixture
def head(samples):
    return hf_ahsd.load_draft(samples / "deepspec-dspark")


@pytest.fixture
def prompts(samples):
    return load_file(samples / "deepspec-dspark/expected.safetensors")["prompts"]


def changed(samples, name, folder, weights=None, **settings):
    """A copy of a sample. A weight that is None is left out."""
    shutil.copytree(samples / name, folder)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | settings))
    all_weights = load_file(samples / name / "model.safetensors") | (weights or {})
    save_file({k: v for k, v in all_weights.items() if v is not None}, folder / "model.safetensors")
    return folder


def head_for(model, samples, folder):
    """A head that borrows both tables, and is as good as random for this model."""
    config = model.config.get_text_config(decoder=True)
    own = {"target_layer_ids": [-1, 0, 1], "mask_token_id": 1, "block_size": 5}
    shape = {"vocab_size": config.vocab_size, "num_target_layers": config.num_hidden_layers}
    return hf_ahsd.load_draft(changed(samples, "zlab-dflash", folder, dflash_config=own, **shape))


@pytest.mark.filterwarnings("ignore:Unfeasible length")
@pytest.mark.parametrize("seed", range(24))
def test_exact_mode_equals_plain(samples, model, seed, tmp_path, monkeypatch):
    rng = random.Random(seed)
    head = hf_ahsd.load_draft(samples / rng.choice(KINDS))
    if seed % 2:
        model = model_of(rng.choice(list(tiny.ARCHITECTURES)), "sdpa")
        head = head_for(model, samples, tmp_path / "head")
    if seed % 4 >= 2:
        monkeypatch.setenv("HF_AHSD_ISA", "torch")
    inputs = tiny.on_device(tiny.batch(lengths := draw_lengths(rng), seed))
    config = {name: rng.random() < 0.7 for name in ("siblings", "lookup", "adaptive_blocks")}
    pair = model.to(tiny.DEVICE), head.to(tiny.DEVICE)
    tiny.assert_equals_plain(*pair, inputs, config, **draw_arguments(rng, max(lengths)))


@pytest.mark.parametrize("target", ["slots", "chain"])
@pytest.mark.parametrize("name", KINDS)
def test_a_row_gains_as_much_in_a_ragged_batch_as_alone(
    samples, model, prompts, name, target, monkeypatch
):
    if target == "chain":
        monkeypatch.setattr("hf_ahsd.frontend.planning.plan.runs_in_slots", lambda *_: False)
    head = hf_ahsd.load_draft(samples / name).to(tiny.DEVICE)
    texts = [prompt[: 8 - at % 3] for at, prompt in enumerate(prompts.tolist())]
    config = ALONE | {"adaptive_blocks": False, "draft_precision": "native"}

    def first_confidences(texts):
        inputs = tiny.on_device(tiny.pad(texts))
        output = tiny.assert_equals_plain(
            model.to(tiny.DEVICE), head, inputs, config, max_new_tokens=14
        )
        rows = output.ahsd_stats.rows or [output.ahsd_stats]
        assert all(row.draft_passes <= row.target_passes for row in rows)
        return [each.confidence or 0 for row in rows for each in row.trace[:7]]

    alone = [each for text in texts for each in first_confidences([text])]
    assert sum(map(bool, alone)) > len(alone) / 2
    assert first_confidences(texts) == pytest.approx(alone, abs=1e-3)


@pytest.mark.parametrize("core", [True, False], ids=["core", "own forward"])
@pytest.mark.parametrize("family", ["qwen3_5_text", "lfm2"])
def test_a_hybrid_target_gives_the_head_its_own_states(
    samples, family, core, tmp_path, monkeypatch
):
    if not core:
        monkeypatch.setenv("HF_AHSD_ISA", "torch")
    model, inputs = families.pair(family)[0], families.inputs(family, [9])
    head, read = head_for(model, samples, tmp_path / "head"), []
    head.fc.register_forward_pre_hook(lambda _, arguments: read.append(arguments[0]))
    config = {"draft_precision": "native", "adaptive_blocks": False}
    arguments = {"max_new_tokens": 16, "suppress_tokens": list(range(3, 48)), "eos_token_id": None}
    output = tiny.assert_equals_plain(model, head, inputs, config, **arguments)
    assert output.ahsd_stats.accepted and output.ahsd_stats.corrected
    states, seen = model(output.sequences, output_hidden_states=True).hidden_states, torch.cat(read)
    expected = torch.cat(states[:2], -1)[0, : len(seen)]
    assert len(seen) > 15
    torch.testing.assert_close(seen[:, : expected.shape[1]], expected, atol=2e-3, rtol=1e-3)


@pytest.mark.parametrize("precision", ["int8", "int4"])
def test_it_pays_in_int8_beside_a_quantized_target(model, head, prompts, precision):
    hf_ahsd.pack_weights(model, tiny.int4_config() if precision == "int4" else precision)
    stats = tiny.assert_equals_plain(
        model, head, tiny.pad(prompts.tolist()), ALONE, max_new_tokens=20
    ).ahsd_stats
    assert stats.new_tokens >= 2.5 * sum(row.target_passes for row in stats.rows)


def test_the_planner_goes_by_the_heads_own_confidence(samples, model, prompts, tmp_path):
    profile = Profile(Costs(PassCost((1, 11), (1.0, 2.5)), PassCost((1, 2), (0.01, 0.02))), 0, 0.75)
    inputs, widths = tiny.pad(prompts[:1].tolist()), []
    for bias in (-9.0, 9.0):
        sure = {"confidence_head.proj.weight": torch.zeros(1, 40)}
        sure["confidence_head.proj.bias"] = torch.tensor([bias])
        head = hf_ahsd.load_draft(changed(samples, "deepspec-dspark", tmp_path / str(bias), sure))
        with tiny.passes_of(model) as passes:
            tiny.ahsd(model, head, inputs, 0, ALONE, profile=profile, max_new_tokens=12)
        widths.append(passes[1].shape[1])
    assert widths[0] < 3 and widths[1] == 6


def test_the_gate_goes_by_it_too(model, head, prompts):
    inputs = tiny.pad(prompts.tolist())
    output = tiny.ahsd(model, head, inputs, 0.1, {"fixed_threshold": 0.5}, max_new_tokens=18)
    assert output.ahsd_stats.bypassed > 0
    for text, stats in zip(output.sequences.tolist(), output.ahsd_stats.rows, strict=True):
        wrong = sum(regret > 1e-4 for regret in tiny.recount(model, text[:8], text[8:]))
        assert wrong == stats.diverged <= 0.1 * 18 + 2


def test_it_offers_trees(model, head, monkeypatch):
    widest, propose = [], BlockProposer.propose

    def noting(proposer, draft_pass):
        widest.append(max(map(len, draft_pass.frontiers.values())))
        propose(proposer, draft_pass)

    monkeypatch.setattr(BlockProposer, "propose", noting)
    head.confidence_head = None
    tiny.assert_equals_plain(model, head, tiny.batch([9, 4]), ALONE, max_new_tokens=24)
    assert max(widest) > 1


@pytest.mark.slow
def test_samples_follow_the_target(model, head, prompts):
    settings, prompt = {"temperature": 4.0, "top_k": 4}, prompts[0].tolist()
    outputs = sampling.sample(model, head, [prompt], **settings)
    chances = sampling.exact_probabilities(model, prompt, settings)
    assert sampling.p_value(sampling.count(outputs), chances) > 0.001
    assert sum(output.ahsd_stats.accepted for output in outputs) > sampling.SAMPLES / 10


def test_it_works_in_bulk_and_with_threads_and_both_kinds_of_cache(model, head, prompts):
    options = {"profile": tiny.PROFILE, "ahsd_config": ALONE}
    plain = model.generate(prompts, max_new_tokens=22)
    answers = hf_ahsd.generate_batch(
        model, prompts.tolist(), assistant_model=head, batch_size=3, max_new_tokens=22, **options
    )
    assert [each.tokens for each in answers] == plain[:, 8:].tolist()

    def second_turn(prompt, keeps_cache=False):
        arguments = {"return_dict_in_generate": True}
        first = model.generate(prompt[None], max_new_tokens=13, **arguments)
        arguments |= {"cache": first["cache"]} if keeps_cache else {}
        return model.generate(first.sequences, max_new_tokens=9, **arguments)

    with hf_ahsd.enable(model, head, **options, continuous_batching=True, prefix_cache="1MB"):
        turns = list(ThreadPoolExecutor(4).map(second_turn, prompts))
    assert torch.equal(torch.cat([each.sequences for each in turns]), plain)
    assert {each.ahsd_stats.prompt_tokens for each in turns} == {1}
    assert sum(each.ahsd_stats.accepted for each in turns) >= 4 * len(turns)
    with hf_ahsd.enable(model, head, **options):
        turn = second_turn(prompts[0], keeps_cache=True)
    assert torch.equal(turn.sequences[0], plain[0]) and turn.ahsd_stats.draft_passes


def test_a_prompt_that_is_read_in_chunks_gives_the_same_blocks(model, head, prompts, monkeypatch):
    def confidences():
        config = ALONE | {"draft_precision": "native", "adaptive_blocks": False}
        inputs = tiny.pad([prompts[0].tolist() * 3])
        output = tiny.ahsd(model, head, inputs, 0, config, max_new_tokens=12)
        return [each.confidence or 0 for each in output.ahsd_stats.trace]

    monkeypatch.setattr(head.config, "block_size", 1)  # so that a guess depends on its place alone
    whole = confidences()
    monkeypatch.setattr("hf_ahsd.frontend.spec._CPU_CHUNK", 7)
    pairs = [(ours, theirs) for ours, theirs in zip(confidences(), whole, strict=True) if ours]
    assert len(pairs) > 3
    assert all(ours == pytest.approx(theirs, abs=1e-4) for ours, theirs in pairs if theirs)
    assert sum(bool(theirs) for _, theirs in pairs) > 1


def test_transformers_own_switch_is_taken_for_it(model, head, prompts):
    arguments = {"config": ALONE, "speculation_type": "dflash", "max_new_tokens": 9}
    output = tiny.ahsd(model, head, tiny.pad(prompts.tolist()), **arguments)
    assert output.ahsd_stats.fallback is None and output.ahsd_stats.draft_passes


@pytest.mark.slow
def test_grammars_and_the_commands_take_it(samples, saved_pair, tmp_path):
    head = head_for(model := tiny.build(vocab_size=257), samples, tmp_path / "head")
    check_grammars_and_commands(model, head, saved_pair[:2], tmp_path, "BlockDraft")


def test_the_server_takes_it(samples, saved_pair, tmp_path):
    head_for(tiny.build(vocab_size=257), samples, tmp_path / "head")
    texts = []
    for draft in ("none", str(tmp_path / "head")):
        pair = Pair.load(Setup(model=str(saved_pair[1]), draft=draft))
        with (
            serving(pair) as client,
            mock.patch.object(
                BlockProposer, "_after", autospec=True, side_effect=BlockProposer._after
            ) as steps,
        ):
            request = {"prompt": "Hello", "max_tokens": 12, "temperature": 0}
            texts.append(client.post("/v1/completions", json=request).json()["choices"][0]["text"])
        assert steps.called == (draft != "none")
    assert texts[0] == texts[1]


def test_load_draft_tells_each_kind(samples, tmp_path):
    gemma4_assistant().save_pretrained(tmp_path)
    folders = [samples / name for name in ("target", "flat", "deepspec-eagle3", "liquid-dspark")]
    drafts = [hf_ahsd.load_draft(each, dtype=torch.bfloat16) for each in (*folders, tmp_path)]
    assert [type(each).__name__ for each in drafts] == [
        *("LlamaForCausalLM", "Eagle3Draft", "Eagle3Draft", "BlockDraft"),
        "Gemma4AssistantForCausalLM",
    ]
    assert {each.dtype for each in drafts} == {torch.bfloat16}
    with pytest.raises(TypeError, match=r"does not take .*revison"):
        hf_ahsd.load_draft(folders[0], revison="main")


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        ("speculators-dflash", {"speculators_model_type": "xpress"}, "of the kind xpress"),
        ("trained", {"speculators_model_type": "peagle"}, "of the kind peagle"),
        ("target", {"architectures": ["EagleLlamaForCausalLM"]}, "kind EagleLlamaForCausalLM"),
        ("target", {"medusa_num_heads": 5}, "of the kind Medusa"),
        ("zlab-dflash", {"projector_type": "domino"}, "of the kind domino"),
        ("zlab-dflash", {"use_swa": True}, "sets `use_swa`"),
        ("zlab-dflash", {"quantization_config": {"quant_method": "fp8"}}, "is a quantized head"),
        ("deepspec-dspark", {"mask_token_id": None}, "lacks `mask_token_id`"),
        ("deepspec-dspark", {"weights": {"hidden_norm.weight": None}}, "lacks .*hidden_norm"),
        ("zlab-dflash", {"weights": {"layers.0.sinks": torch.ones(4)}}, "no place .*sinks"),
    ],
)
def test_a_head_that_cannot_be_run_is_refused_by_name(samples, tmp_path, name, change, cause):
    with pytest.raises(ValueError, match=cause):
        hf_ahsd.load_draft(changed(samples, name, tmp_path / "head", **change))


def test_a_head_is_refused_for_another_model_and_as_a_language_model(samples, model, head):
    with pytest.raises(ValueError, match="its target had 8 layers, and the model has 6"):
        hf_ahsd.enable(tiny.build(num_hidden_layers=6), head)
    misloaded = AutoModelForCausalLM.from_pretrained(samples / "deepspec-dspark")
    with pytest.raises(ValueError, match=r"no language model\. Load it with hf_ahsd\.load_draft"):
        tiny.ahsd(model, misloaded, tiny.batch([5]), max_new_tokens=4)
