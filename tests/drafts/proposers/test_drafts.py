"""Drafts of every quality and form, and the lean path that runs them."""

import copy
import gc
import weakref

import peft
import pytest
import torch
from accelerate import dispatch_model

import hf_ahsd
from hf_ahsd.drafts.forward import DraftForward, draft_method
from hf_ahsd.executor.costs import STOCK, PassMethod
from hf_ahsd.executor.forward.lean import LeanForward
from hf_ahsd.executor.forward.stock import StockForward
from hf_ahsd.executor.runners.base import ForwardRequest
from hf_ahsd.executor.runners.slots import SlotRunner
from hf_ahsd.executor.tree import DraftTree
from tests import tiny

YARN = {"rope_parameters": {"rope_type": "yarn", "factor": 4.0}}


@torch.no_grad()
def read_a_tree(forward):
    runner, tree = SlotRunner(forward, slots=2), DraftTree()
    four, five = tree.add_chain([4]) + tree.add_chain([5])
    nodes = [four, five, *tree.add_chain([6, 7], four)]
    first = runner.forward(
        [ForwardRequest(0, [1, 2, 3, 9, 8, 7], tree, nodes), ForwardRequest(1, [5], tree, [four])]
    )
    text = [1, 2, 3, 9, 8, 7, 4, 6, 1]
    runner.commit_accepted([(0, text)])
    return torch.cat([*first, *runner.forward([ForwardRequest(0, text)])])


@pytest.mark.parametrize(("quantize", "error"), [(False, 1e-5), (True, 0.08)])
@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("llama", {}),
        ("llama", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True, **YARN}),
        ("mistral", {}),
        ("qwen2", {}),
        ("qwen3", {}),
    ],
)
def test_a_drafts_fast_forward_matches_the_stock_one(kind, settings, quantize, error):
    model = tiny.build(kind, **settings)
    for weight in model.parameters():
        if weight.dim() == 1:  # gains start at 1 and biases at 0, which would hide mistakes
            weight.data += 0.2 * torch.randn_like(weight)
    before = copy.deepcopy(model.state_dict())
    expected = read_a_tree(StockForward(model))
    forward = DraftForward(model, PassMethod("core", True)) if quantize else LeanForward(model)
    assert (read_a_tree(forward) - expected).norm() < error * expected.norm()
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_hooks_dora_and_other_families_use_the_stock_forward(model):
    config = hf_ahsd.AHSDConfig()
    assert draft_method(model, config) == PassMethod("core", int8_copy=True)
    assert draft_method(tiny.build("gpt2"), config).forward == "stock"
    with model.register_forward_pre_hook(lambda *_: None):
        assert draft_method(model, config) == STOCK
        with pytest.raises(ValueError, match="needs an unmodified draft"):
            draft_method(model, hf_ahsd.AHSDConfig(draft_precision="int8"))
    adapted = peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"], use_dora=True))
    assert draft_method(adapted.get_base_model(), config) == STOCK


@pytest.mark.parametrize(
    "edit",
    [
        lambda m: m.lm_head.weight.data.neg_(),
        lambda m: m.model.layers[1].mlp.up_proj.weight.data[3, 5].add_(9),
        lambda m: m.lm_head.weight.data.copy_(m.lm_head.weight.roll(1, 0)),
        lambda m: m.load_state_dict(tiny.build(seed=3).state_dict()),
    ],
)
def test_changed_weights_leave_no_stale_copy(model, edit, without_core):
    read_a_tree(DraftForward(model, PassMethod("lean")))
    edit(model)
    fresh = read_a_tree(DraftForward(model, PassMethod("lean")))
    torch.testing.assert_close(fresh, read_a_tree(StockForward(model)), atol=1e-4, rtol=1e-4)


def test_the_lean_copy_is_built_once_and_dies_with_its_draft(model, monkeypatch, without_core):
    copies, build = [], LeanForward.__init__

    def counted(lean, source):
        if source.config.hidden_size == model.config.hidden_size:  # and so not the replica
            copies.append(weakref.ref(lean))
        build(lean, source)

    monkeypatch.setattr(LeanForward, "__init__", counted)
    draft = tiny.noised(model)
    for _ in range(3):
        tiny.ahsd(model, draft, tiny.batch([4]), max_new_tokens=5)
    assert len(copies) == 1
    del draft
    gc.collect()
    assert copies[0]() is None


@pytest.mark.parametrize("do_sample", [False, True])
@pytest.mark.parametrize("size", [40, 64])
@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_embeddings_padded_to_different_sizes(kind, size, do_sample):
    model, inputs = tiny.build(kind), tiny.batch([7, 2, 5] if do_sample else [6])
    draft = copy.deepcopy(model)
    draft.resize_token_embeddings(size, mean_resizing=False)
    output = tiny.assert_equals_plain(
        model, draft, inputs, max_new_tokens=30, do_sample=do_sample, top_k=1
    )
    assert output.ahsd_stats.accepted > 0
    assert tiny.ahsd(model, draft, inputs, 1, max_new_tokens=30).sequences.max() < tiny.VOCABULARY


def test_the_target_finishes_alone_past_the_drafts_context(model, inputs):
    draft = tiny.build("gpt2", max_position_embeddings=12)
    output = tiny.assert_equals_plain(model, draft, inputs, max_new_tokens=30)
    assert output.ahsd_stats.draft_passes > 0
    assert all(
        token.confidence is None for row in output.ahsd_stats.rows for token in row.trace[12:]
    )


@pytest.mark.parametrize("do_sample", [False, True])
def test_the_target_as_its_own_draft_is_always_accepted(model, inputs, do_sample):
    arguments = {"config": {"lookup": False}, "max_new_tokens": 60, "do_sample": do_sample}
    stats = tiny.ahsd(model, model, inputs, **arguments).ahsd_stats
    assert stats.corrected == stats.diverged == 0
    assert stats.accepted + stats.decoded == stats.new_tokens
    assert stats.accepted > 0.6 * stats.new_tokens


def test_a_draft_that_is_always_wrong_is_rested(model, inputs):
    wrong, config = tiny.sharpened(model, -20), {"lookup": False}
    output = tiny.assert_equals_plain(model, wrong, inputs, config, max_new_tokens=400)
    assert output.ahsd_stats.accepted == 0
    late = output.ahsd_stats.rows[0].trace[200:]
    assert 0 < sum(token.confidence is not None for token in late) < 0.05 * len(late)


@pytest.mark.parametrize("precision", ["stock", "native", "int8"])
@pytest.mark.parametrize("do_sample", [False, True])
def test_nan_from_the_draft_only_costs_speed(model, draft, inputs, precision, do_sample):
    draft.model.layers[0].mlp.up_proj.weight.data[0, 0] = float("nan")
    arguments = {"max_new_tokens": 12, "do_sample": do_sample, "top_k": 1, "typical_p": 0.9}
    output = tiny.ahsd(model, draft, inputs, 1, {"draft_precision": precision}, **arguments)
    assert torch.equal(output.sequences, model.generate(**inputs, **arguments))


def test_lookup_drafts_when_there_is_no_draft(model, inputs):
    cycle = {"prefix_allowed_tokens_fn": lambda _, ids: [1 + len(ids) % 5]}
    output = tiny.ahsd(model, None, inputs, 1, max_new_tokens=60, **cycle)
    assert torch.equal(output.sequences, model.generate(**inputs, max_new_tokens=60, **cycle))
    stats = output.ahsd_stats
    assert stats.target_passes < 20
    assert stats.bypassed == stats.relaxed == stats.draft_passes == 0


def test_lookup_saves_draft_passes_on_copied_text(model):
    def counting(_, ids):
        return [1 + len(ids) % 5]

    counting.stateless = True
    arguments = {"prefix_allowed_tokens_fn": counting, "max_new_tokens": 60}
    passes = [
        tiny.ahsd(
            model, model, tiny.pad([[1, 2, 3, 4, 5] * 2]), config={"lookup": on}, **arguments
        ).ahsd_stats.draft_passes
        for on in (True, False)
    ]
    assert passes[0] < passes[1] / 2


def test_a_draft_in_another_dtype(model, draft, inputs):
    output = tiny.assert_equals_plain(model, draft.bfloat16(), inputs, max_new_tokens=20)
    assert output.ahsd_stats.accepted > 0


def test_a_target_offloaded_to_disk(model, draft, inputs, tmp_path):
    places = {"model.embed_tokens": "disk", "model.layers": "disk"}
    places |= dict.fromkeys(["model.norm", "model.rotary_emb", "lm_head"], "cpu")
    expected = model.generate(**inputs, max_new_tokens=12)
    dispatch_model(model, places, offload_dir=tmp_path)
    assert torch.equal(tiny.ahsd(model, draft, inputs, max_new_tokens=12).sequences, expected)


def test_a_lora_target(route, model, draft, inputs):
    lora = peft.LoraConfig(
        target_modules=["q_proj", "v_proj"], init_lora_weights=False, task_type="CAUSAL_LM"
    )
    adapted = peft.get_peft_model(model, lora).eval()
    ours = route(adapted, **inputs, assistant_model=draft, max_divergence=0, max_new_tokens=20)
    assert torch.equal(ours, adapted.generate(**inputs, max_new_tokens=20))


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:.*quantize")
def test_a_dynamically_quantized_target_gets_plains_tokens(model, draft, inputs):
    quantized = torch.ao.quantization.quantize_dynamic(model, {torch.nn.Linear})
    with pytest.warns(UserWarning, match="share one scale.*without the draft"):
        tiny.assert_equals_plain(quantized, draft, inputs, max_new_tokens=20)


def test_bf16_differs_from_plain_only_at_a_near_tie(model, draft, inputs):
    model.bfloat16()
    arguments = {"max_new_tokens": 80, "output_logits": True}
    ours = tiny.ahsd(model, draft, inputs, **arguments).sequences[:, -80:]
    plain = model.generate(**inputs, **arguments, return_dict_in_generate=True)
    for row, (mine, theirs) in enumerate(zip(ours, plain.sequences[:, -80:], strict=True)):
        first = next(iter((mine != theirs).nonzero().view(-1).tolist()), 79)
        logits = plain.logits[first][row]
        assert logits.max() - logits[mine[first]] < 0.15


def test_calls_leave_no_tensors_behind(model, draft, inputs):
    def tensors_alive():
        return sum(type(each) is torch.Tensor for each in gc.get_objects())

    counts = []
    gc.disable()  # a cache that waits for the cycle collector holds its memory for too long
    try:
        for _ in range(3):
            hf_ahsd.generate(
                model,
                **inputs,
                assistant_model=draft,
                max_new_tokens=9,
                min_new_tokens=2,
                eos_token_id=4,
            )
            counts.append(tensors_alive())
    finally:
        gc.enable()
    assert counts[1] == counts[2]


@pytest.mark.parametrize("precision", ["stock", "native", "int8"])
@pytest.mark.parametrize("context", [torch.inference_mode, lambda: torch.autocast("cpu")])
def test_the_callers_context_does_not_break_a_draft(model, draft, inputs, precision, context):
    config = {"draft_precision": precision}
    with context():
        assert tiny.ahsd(model, draft, inputs, 0, config, max_new_tokens=20).ahsd_stats.accepted
    tiny.assert_equals_plain(model, draft, inputs, config, max_new_tokens=20)


@pytest.mark.parametrize("has_draft", [False, True])
def test_a_block_can_be_deeper_than_pythons_stack(has_draft):
    model = tiny.build(max_position_embeddings=4096, num_hidden_layers=1)
    if not has_draft:
        model.lm_head.weight.data.zero_()  # it writes token 0 for ever, which lookup foresees
    cap = {"num_assistant_tokens" if has_draft else "prompt_lookup_num_tokens": 2000}
    draft, config = model if has_draft else None, {"adaptive_blocks": False}
    output = tiny.ahsd(
        model, draft, tiny.pad([[int(has_draft)] * 9]), 0, config, max_new_tokens=1201, **cap
    )
    text = output.sequences[0].tolist()
    assert max(tiny.recount(model, text[:9], text[9:])) < 1e-4
    assert (output.ahsd_stats.target_passes, output.ahsd_stats.accepted) == (1, 1200)


@pytest.mark.parametrize("names", [["b"], ["b", "__base__", "default"]])
@pytest.mark.parametrize("kind", ["llama", "olmo2"])
def test_each_row_can_name_its_lora_adapter(route, kind, names):
    model = tiny.build(kind, intermediate_size=48)
    draft, inputs = tiny.noised(model), tiny.batch([6, 3, 5][: len(names)]) | {"max_new_tokens": 20}
    lora = peft.LoraConfig(
        target_modules=["v_proj"], init_lora_weights=False, lora_alpha=6, task_type="CAUSAL_LM"
    )
    adapted = peft.get_peft_model(model, lora)
    adapted.add_adapter("b", copy.deepcopy(lora))
    plain = adapted.eval().generate(**inputs, adapter_names=names)
    arguments = {"assistant_model": draft, "max_divergence": 0, "adapter_names": names}
    ours = route(adapted, **inputs, **arguments, return_dict_in_generate=True)
    assert ours.sequences.tolist() == plain.tolist() != adapted.generate(**inputs).tolist()
    assert ours.ahsd_stats.accepted > 0
    arguments |= {"adapter_names": ["b"], "max_new_tokens": 20}
    results = hf_ahsd.generate_batch(adapted, inputs["input_ids"][:1].tolist() * 2, **arguments)
    assert [result.tokens for result in results] == [plain[0, 6:].tolist()] * 2
