"""EAGLE-3 heads, against logits and a trained head from the `speculators` package."""

import copy
import json
import random
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from safetensors.torch import load_file, save_file

import hf_ahsd
from hf_ahsd.drafts.heads.runner import HeadRunner, SteppedForward
from hf_ahsd.executor.costs import PassMethod
from hf_ahsd.executor.forward.selection import best_forward
from hf_ahsd.executor.runners.base import ForwardRequest
from hf_ahsd.executor.runners.slots import SlotRunner
from hf_ahsd.executor.tree import ROOT, DraftTree
from hf_ahsd.kernels.cache_specs import Features
from tests import tiny
from tests.drafts.heads.routes import check_grammars_and_commands
from tests.engine.accept import test_sampling as sampling
from tests.executor.forward.test_device_traffic import counting_steps
from tests.test_differential import draw_arguments, draw_lengths, model_of

on_both_forwards = pytest.mark.parametrize("core", [True, False], ids=["core", "stock"])


@pytest.fixture(autouse=True)
def _forward(request, monkeypatch):
    if not getattr(request.node, "callspec", None) or request.node.callspec.params.get(
        "core", True
    ):
        return
    monkeypatch.setenv("HF_AHSD_ISA", "torch")


def head_for(model, samples, folder, layers=(0, 1, 2)):
    """The trained head's layer, which is as good as random for another model."""
    shutil.copytree(samples / "trained", folder)
    config, size = json.loads((folder / "config.json").read_text()), model.config.vocab_size
    config["eagle_aux_hidden_state_layer_ids"] = layers
    config["transformer_layer_config"]["vocab_size"] = size
    (folder / "config.json").write_text(json.dumps(config))
    weights = load_file(samples / "trained/model.safetensors")
    weights = {k: v for k, v in weights.items() if k not in ("d2t", "embed_tokens.weight")}
    weights["lm_head.weight"] = torch.randn(size, 32) * 0.3
    save_file(weights, folder / "model.safetensors")
    return hf_ahsd.Eagle3Draft.from_pretrained(folder)


def tokens_per_pass(model, head, expected, **config):
    config, tokens, passes = {"lookup": False, **config}, 0, 0
    model.to(tiny.DEVICE), head.to(tiny.DEVICE)
    for prompt in expected["prompts"][:4].tolist():
        inputs = tiny.on_device(tiny.pad([prompt]))
        stats = tiny.assert_equals_plain(model, head, inputs, config, max_new_tokens=18).ahsd_stats
        tokens, passes = tokens + stats.new_tokens, passes + stats.target_passes
    return tokens / passes


@on_both_forwards
@pytest.mark.parametrize("name", ["trained", "flat", "input_norm", "qwen3"])
@torch.no_grad()
def test_three_steps_give_the_packages_logits(samples, model, expected, name, core):
    head, text = hf_ahsd.Eagle3Draft.from_pretrained(samples / name), expected["text"].tolist()
    ids = torch.arange(48) if head.token_ids is None else head.token_ids
    for end in (2, 5, 9):
        target = SlotRunner(
            best_forward(model), 1, Features(head.feature_layers(model), model.config.hidden_size)
        )
        target.forward([ForwardRequest(0, text[: end - 1], DraftTree(), [])])
        runner = HeadRunner(SteppedForward(head, PassMethod("lean"), model, target.cache), 1)
        tree, node = DraftTree(), ROOT
        for step in range(3):
            nodes = [node := tree.add(node, text[end + step - 1])] if step else []
            [logits] = runner.forward([ForwardRequest(0, text[:end], tree, nodes)])
            torch.testing.assert_close(
                logits[-1, ids], expected[name][step, end - 2], atol=2e-3, rtol=1e-3
            )
            assert logits[-1].isfinite().sum() == len(ids)


@on_both_forwards
def test_the_trained_head_pays_only_when_it_is_wired_right(
    model, head, expected, core, monkeypatch
):
    right = tokens_per_pass(model, head, expected)
    misled = copy.deepcopy(head)
    misled.config.feature_layers = [6, 7, 8]
    wrong_layers = tokens_per_pass(model, misled, expected)
    kind = type(best_forward(model).new_cache(1, None))
    features = kind.read_features

    def one_too_early(cache, row, start, end):
        first = features(cache, row, 0, min(end, 1)) if start == 0 else []
        return first + features(cache, row, max(start - 1, 0), end - 1)

    monkeypatch.setattr(kind, "read_features", one_too_early)
    wrong_shift = tokens_per_pass(model, head, expected)
    assert right >= 2.5
    assert max(wrong_layers, wrong_shift) < 0.6 * right


@pytest.mark.slow
@on_both_forwards
@pytest.mark.parametrize("precision", ["int8", "float16", "int8 head"])
def test_it_pays_in_any_precision(model, head, expected, precision, core):
    if precision == "int8":
        hf_ahsd.pack_weights(model, "int8")
    elif precision == "float16":
        model.half(), head.half()
    config = {"draft_precision": "int8"} if precision == "int8 head" else {}
    assert tokens_per_pass(model, head, expected, **config) >= 2.5


@pytest.mark.filterwarnings("ignore:Unfeasible length")
@pytest.mark.parametrize("seed", range(30))
def test_exact_mode_equals_plain(samples, model, head, seed, tmp_path, monkeypatch):
    rng = random.Random(seed)
    if seed % 2:
        model = model_of(rng.choice(list(tiny.ARCHITECTURES)), "sdpa")
        head = head_for(model, samples, tmp_path / "head")
    if seed % 4 >= 2:
        monkeypatch.setenv("HF_AHSD_ISA", "torch")
    inputs = tiny.on_device(tiny.batch(lengths := draw_lengths(rng), seed))
    config = {name: rng.random() < 0.7 for name in ("siblings", "lookup", "adaptive_blocks")}
    pair = model.to(tiny.DEVICE), head.to(tiny.DEVICE)
    tiny.assert_equals_plain(*pair, inputs, config, **draw_arguments(rng, max(lengths)))


@pytest.mark.slow
def test_samples_follow_the_target(model, head, expected):
    settings, prompt = {"temperature": 4.0, "top_k": 4}, expected["prompts"][0].tolist()
    outputs = sampling.sample(model, head, [prompt], **settings)
    chances = sampling.exact_probabilities(model, prompt, settings)
    assert sampling.p_value(sampling.count(outputs), chances) > 0.001
    assert sum(output.ahsd_stats.accepted for output in outputs) > sampling.SAMPLES / 10


def test_the_gate_and_the_budget_work(model, head, expected):
    inputs = tiny.pad(expected["prompts"].tolist())
    output = tiny.ahsd(model, head, inputs, 0.1, {"fixed_threshold": 0.5}, max_new_tokens=18)
    assert output.ahsd_stats.bypassed > 0
    for text, stats in zip(output.sequences.tolist(), output.ahsd_stats.rows, strict=True):
        wrong = sum(regret > 1e-4 for regret in tiny.recount(model, text[:12], text[12:]))
        assert wrong == stats.diverged <= 0.1 * 18 + 1


@on_both_forwards
def test_it_works_in_bulk_and_with_threads_and_both_kinds_of_cache(model, head, expected, core):
    prompts, options = expected["prompts"].tolist(), {"max_divergence": 0, "profile": tiny.PROFILE}
    plain = model.generate(expected["prompts"], max_new_tokens=18)
    answers = hf_ahsd.generate_batch(
        model, prompts, assistant_model=head, batch_size=3, max_new_tokens=18, **options
    )
    assert [each.tokens for each in answers] == plain[:, 12:].tolist()

    def second_turn(prompt, keeps_cache=False):
        arguments = {"return_dict_in_generate": True}
        first = model.generate(prompt[None], max_new_tokens=11, **arguments)
        arguments |= {"cache": first["cache"]} if keeps_cache else {}
        return model.generate(first.sequences, max_new_tokens=7, **arguments)

    options["ahsd_config"] = {"lookup": False}
    with hf_ahsd.enable(model, head, **options, continuous_batching=True, prefix_cache="1MB"):
        turns = list(ThreadPoolExecutor(4).map(second_turn, expected["prompts"]))
    assert torch.equal(torch.cat([each.sequences for each in turns]), plain)
    assert {each.ahsd_stats.prompt_tokens for each in turns} == {1}
    assert sum(each.ahsd_stats.accepted for each in turns) >= 3 * len(turns)
    with hf_ahsd.enable(model, head, **options):
        turn = second_turn(expected["prompts"][0], keeps_cache=True)
    assert torch.equal(turn.sequences[0], plain[0]) and turn.ahsd_stats.draft_passes


@pytest.mark.slow
def test_grammars_and_the_commands_take_a_head(samples, saved_pair, tmp_path):
    head = head_for(model := tiny.build(vocab_size=257), samples, tmp_path / "head")
    check_grammars_and_commands(model, head, saved_pair[:2], tmp_path, "Eagle3Draft")


def flat_head(samples, folder, **changes):
    config = json.loads((shutil.copytree(samples / "flat", folder) / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | changes))
    return hf_ahsd.Eagle3Draft.from_pretrained(folder)


@pytest.mark.parametrize(("named", "read"), [([1, 3, 4], [2, 4, 5]), ([4, 6, 8], [4, 6, 8])])
def test_layers_mean_what_their_publisher_meant(samples, model, tmp_path, named, read):
    head = flat_head(samples, tmp_path / "head", eagle_aux_hidden_state_layer_ids=named)
    assert head.feature_layers(model) == read


def test_an_unknown_activation_is_named(samples, tmp_path):
    with pytest.raises(ValueError, match="unknown activation, 'swish2'"):
        flat_head(samples, tmp_path / "head", hidden_act="swish2")


def confidences(model, head):
    config = {"draft_precision": "native"}
    stats = tiny.ahsd(model, head, tiny.batch([9]), 0, config, max_new_tokens=9).ahsd_stats
    assert stats.draft_passes
    return [token.confidence for token in stats.trace]


def test_a_head_with_mrope_numbers_text_as_usual(samples, model, tmp_path):
    plain = flat_head(samples, tmp_path / "plain")
    rope = {"type": "mrope", "mrope_section": [2, 1, 1]}
    theta = plain.config.rope_parameters["rope_theta"]
    head = flat_head(
        samples, tmp_path / "m", rope_parameters=None, rope_scaling=rope, rope_theta=theta
    )
    assert confidences(model, head) == confidences(model, plain)


def test_a_head_without_an_output_layer_borrows_the_targets(samples, model, tmp_path):
    weights = load_file(samples / "trained/model.safetensors")
    del weights["d2t"], weights["lm_head.weight"]
    traces = []
    for own in ({}, {"lm_head.weight": model.lm_head.weight.detach()}):
        folder = shutil.copytree(samples / "trained", tmp_path / str(len(own)))
        save_file(weights | own, folder / "model.safetensors")
        traces.append(confidences(model, hf_ahsd.Eagle3Draft.from_pretrained(folder)))
    assert traces[0] == pytest.approx(traces[1], abs=1e-4)


@pytest.mark.usefixtures("without_core")
@pytest.mark.parametrize("rows", [1, 8])
def test_a_step_reads_once_and_uploads_once(model, head, expected, rows, monkeypatch):
    inputs = tiny.pad(expected["prompts"][:rows].tolist())
    tiny.ahsd(model, head, inputs, max_new_tokens=3)
    with counting_steps(monkeypatch) as steps:
        tiny.ahsd(model, head, inputs, max_new_tokens=60, num_assistant_tokens=6)
    for _, *counts in steps.values():
        assert len(counts) > 3
        assert max(each.get("reads", 0) for each in counts) == 1
        assert max(each.get("uploads", 0) for each in counts) == 1


@pytest.mark.parametrize(
    ("shape", "mismatch"),
    [
        ({"hidden_size": 64}, "32 channels, and the model's have 64"),
        ({"num_hidden_layers": 3}, r"layers \[2, 4, 5\], and the model has 3"),
        ({"vocab_size": 40}, "vocabulary has 48 tokens, and the model's 40"),
    ],
)
def test_a_head_for_another_model_is_refused(head, shape, mismatch):
    with pytest.raises(ValueError, match=mismatch):
        hf_ahsd.enable(tiny.build(**{"num_hidden_layers": 8} | shape), head)


def test_what_is_no_whole_head_is_refused(samples, tmp_path):
    with pytest.raises(ValueError, match="is no EAGLE-3 head"):
        hf_ahsd.Eagle3Draft.from_pretrained(samples / "target")
    for name, file in (("flat", "pytorch_model.bin"), ("trained", "model.safetensors")):
        folder = shutil.copytree(samples / name, tmp_path / name)
        (folder / file).write_bytes((folder / file).read_bytes()[:-99])
        with pytest.raises(ValueError, match="damaged or cut off"):
            hf_ahsd.Eagle3Draft.from_pretrained(folder)
