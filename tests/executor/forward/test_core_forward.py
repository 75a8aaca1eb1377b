"""Whole passes in the core: the model's own arithmetic, with the same bits however they are cut."""

import functools
import random
import sys

import pytest
import torch
from torch import nn
from transformers.models.llama import modeling_llama
from transformers.models.qwen3.modeling_qwen3 import Qwen3RMSNorm

import hf_ahsd
from hf_ahsd.drafts.forward import has_lean_form
from hf_ahsd.executor.families.readers import READERS
from hf_ahsd.executor.forward.core import CoreForward
from hf_ahsd.executor.forward.selection import best_forward, core_forward, suits_core, why_not_core
from hf_ahsd.executor.model.info import model_info
from hf_ahsd.executor.runners.base import ForwardRequest, PrefillChunk
from hf_ahsd.executor.runners.slots import SlotRunner
from hf_ahsd.executor.tree import DraftTree
from hf_ahsd.kernels import library
from hf_ahsd.kernels.library import core_name, runnable_builds
from tests import families, tiny
from tests.drafts.proposers.test_drafts import YARN
from tests.kernels.test_kernels import error

SIZES = {"intermediate_size": 48, "num_key_value_heads": 2, "tie_word_embeddings": False}
EXPERTS = families.EXPERTS | {"num_experts": 5}
SHARED = EXPERTS | {"shared_expert_intermediate_size": 9}
DELTA = families.QWEN3_5 | {"linear_num_value_heads": 4, "linear_value_head_dim": 37}
GRANITE = {"embedding_multiplier": 3.0, "residual_multiplier": 0.7, "logits_scaling": 2.0}
SHARPER = {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 16}
GEMMA4_EXPERTS = {"enable_moe_block": True, "top_k_experts": 2, **EXPERTS, **families.GEMMA4_LARGE}
#: By model type. After a colon, a name may go on.
FAMILIES = {
    "llama": {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True, **YARN},
    "llama:one key head": {"hidden_size": 64, "num_attention_heads": 16, "num_key_value_heads": 1},
    "mistral": {"sliding_window": 21, "head_dim": 70},
    "qwen2": {},
    "qwen3": {},
    "smollm3": {"intermediate_size": 45, "num_key_value_heads": 1, "no_rope_layer_interval": 2},
    "phi3": {"partial_rotary_factor": 0.5},
    "gemma3_text": {},
    "gemma4_text": families.GEMMA4 | {"final_logit_softcapping": 3.0, "use_double_wide_mlp": True},
    "gemma4_text:experts": GEMMA4_EXPERTS,
    "olmo2": {},
    "olmo3": families.MIXED,
    "ministral3": {"head_dim": 8, "rope_parameters": SHARPER | {"llama_4_scaling_beta": 0.3}},
    "granite": GRANITE,
    "granitemoe": GRANITE | {"num_local_experts": 6, "num_experts_per_tok": 3},
    "mixtral": {},
    "qwen2_moe": SHARED,
    "qwen3_moe": EXPERTS | {"norm_topk_prob": True, "mlp_only_layers": [0]},
    "gpt_oss": families.MIXED
    | {"num_local_experts": 5, "intermediate_size": 24, "swiglu_limit": 1.0},
    "qwen3_5_text": DELTA,
    "qwen3_5_moe_text": DELTA | SHARED,
    "lfm2": {"layer_types": ["conv", "full_attention", "conv"], "num_hidden_layers": 3},
    "lfm2_moe": families.LFM2_MOE | {"num_experts": 5, "routed_scaling_factor": 1.5},
    "qwen3_next": families.DELTA | SHARED | {"head_dim": 8, "linear_num_value_heads": 4},
    "granitemoehybrid": GRANITE | families.GRANITE4 | {"num_local_experts": 5, "mamba_n_groups": 2},
    "nemotron_h": families.NEMOTRON | {"routed_scaling_factor": 2.5},
    "gemma4_unified_text": families.MIXED | {"global_head_dim": 16, "attention_k_eq_v": True},
}
PRECISIONS = {"float32": 2e-5, "float16": 0.01, "bfloat16": 0.06, "int8": 0.06, "int4": 0.06}


def build(name, precision="float32"):
    model = tiny.build(name.partition(":")[0], **SIZES | FAMILIES[name])
    generator = torch.Generator().manual_seed(0)
    for key, weight in model.state_dict().items():
        # Gains start at 1 and biases at 0, which would hide mistakes.
        if weight.dim() == 1 or key.endswith("bias"):
            weight += 0.2 * torch.randn(weight.shape, generator=generator)
        if key.endswith("A_log"):  # or the state would be forgotten at once
            weight -= 4
    if not precision.startswith("int"):
        return model.to(getattr(torch, precision))
    hf_ahsd.pack_weights(model.bfloat16(), "int8" if precision == "int8" else tiny.int4_config())
    return model


@torch.no_grad()
def errors_on_a_tree(model):
    """Of the core against the model's own forward, after a text and each node of its tree."""
    [text], tree = tiny.unpadded(tiny.batch([40])), DraftTree()
    nodes = [*tree.add_chain([5, 6, 7, 8, 9]), *tree.add_chain([4, 3]), tree.add(2, 11)]
    [ours] = SlotRunner(CoreForward(model), 1).forward([ForwardRequest(0, text, tree, nodes)])
    own = [model(torch.tensor([text + tree.path(node)])).logits[0, -1] for node in (0, *nodes)]
    return torch.tensor([error(*pair) for pair in zip(ours, own, strict=True)])


def test_every_reader_is_tested():
    # These run with their images, in test_families.py.
    towers = {"qwen2_5_vl_text", "qwen3_vl_text", "qwen3_vl_moe_text"}
    assert {name.partition(":")[0] for name in FAMILIES} | towers == set(READERS)


@pytest.mark.parametrize(
    ("name", "precision"),
    # A family's reader treats the two 16-bit formats alike, so one family answers for float16.
    [
        (name, each)
        for name in FAMILIES
        for each in PRECISIONS
        if each != "float16" or name == "llama"
    ],
)
def test_it_does_the_models_own_arithmetic(name, precision, monkeypatch):
    model = build(name, precision)
    assert why_not_core(model) is None
    for build_name in runnable_builds():
        monkeypatch.setenv("HF_AHSD_ISA", build_name)
        errors = errors_on_a_tree(model)
        assert errors.median() < PRECISIONS[precision]
        # Rounding may give a token another expert. Any other error stays near the usual one.
        may_reroute = precision != "float32" and "experts" in repr(model)
        worst = errors.sort().values[-3 if may_reroute else -1]
        assert worst < PRECISIONS[precision] * (1 if precision == "float32" else 2.5)


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("kind", ["llama", "mistral"])
@torch.no_grad()
def test_a_text_of_several_spans(kind, precision, instruction_set):
    model, [text] = build(kind, precision), tiny.unpadded(tiny.batch([1100]))
    runner = SlotRunner(best_forward(model), slots=1)
    ends = range(100, 1101, 100)
    found = torch.cat([runner.forward([ForwardRequest(0, text[:end])])[0] for end in ends])
    expected = model(torch.tensor([text])).logits[0, 99::100]
    assert error(found, expected) < 2 * PRECISIONS[precision]


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_a_hidden_cell_has_no_effect_even_if_it_is_not_finite(precision):
    model, tree = build("qwen3", precision), DraftTree()
    model.model.embed_tokens.weight.data[9] = torch.inf
    nodes = [*tree.add_chain([9]), *tree.add_chain([4, 9])]
    [logits] = SlotRunner(CoreForward(model), 1).forward(
        [ForwardRequest(0, [1, 2, 3], tree, nodes)]
    )
    assert logits.isfinite().all(1).tolist() == [True, False, True, False]


def draw_setting(seed, rng, monkeypatch):
    """The families take turns."""
    monkeypatch.setenv("HF_AHSD_ISA", rng.choice(runnable_builds()))
    return build(list(FAMILIES)[seed % len(FAMILIES)], rng.choice(list(PRECISIONS)))


@pytest.mark.parametrize("seed", range(2 * len(FAMILIES)))
def test_any_tree_gives_the_bits_of_a_token_at_a_time(seed, monkeypatch, threads):
    rng = random.Random(seed)
    forward = CoreForward(draw_setting(seed, rng, monkeypatch))

    def token():
        return rng.randrange(tiny.VOCABULARY)

    # The longer texts end near the end of a block, and of a span.
    lengths = [rng.choice([rng.randint(1, 90), 120, 505]) for _ in range(rng.randint(1, 3))]
    texts = [[token() for _ in range(length)] for length in lengths]
    runner, found = SlotRunner(forward, len(texts)), {}
    for size in rng.choices([5, 33, 200], k=rng.randrange(4)):
        runner.prefill([PrefillChunk(row, text, size) for row, text in enumerate(texts)])
    for _ in range(3):
        threads(rng.choice([1, 2, 3, 4, 16]))
        requests = []
        for row, text in enumerate(texts):
            tree = DraftTree()
            for _ in range(rng.choice([0, 3, 25])):
                tree.add(rng.randrange(len(tree.tokens) // 2, len(tree.tokens)), token())
            requests.append(ForwardRequest(row, list(text), tree, range(1, len(tree.tokens))))
        for (row, text, tree, _), logits in zip(requests, runner.forward(requests), strict=True):
            found |= {(*text, *tree.path(node)): each for node, each in enumerate(logits)}
            texts[row] += [*tree.path(rng.randrange(len(tree.tokens))), token()]
        runner.commit_accepted(enumerate(texts))

    threads(1)
    for text in [*map(tuple, texts), *rng.sample(list(found), 3)]:
        alone, compared = SlotRunner(forward, slots=1), 0
        for length in range(max(len(text) - 90, 1), len(text) + 1):
            [[logits]] = alone.forward([ForwardRequest(0, text[:length])])
            if text[:length] in found:
                assert torch.equal(logits, found[text[:length]])
                compared += 1
        assert compared


@pytest.mark.parametrize("precision", [None, "int8"])
@pytest.mark.parametrize("kind", ["llama", "mixtral"])
@pytest.mark.parametrize("pool", ["torch's", "its own"])
def test_rows_in_slices_and_longer_chunks_keep_the_bits(
    kind, precision, pool, threads, monkeypatch
):
    """Only rows of more than 256 numbers are cut."""
    model = tiny.build(kind, hidden_size=552, intermediate_size=776, initializer_range=0.05)
    if precision:
        hf_ahsd.pack_weights(model, precision)
    if pool == "its own":
        monkeypatch.setattr(library._openmp, "launch", None)
    forward, [text] = CoreForward(model), tiny.unpadded(tiny.batch([200]))

    def logits(count):
        threads(count)
        runner = SlotRunner(forward, slots=1)
        requests = [ForwardRequest(0, text[:end]) for end in (195, 196, 200)]
        return torch.cat([runner.forward([each])[0] for each in requests])

    expected = logits(1)
    for count in (2, 7, 64):
        assert torch.equal(logits(count), expected)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(len(FAMILIES)))
def test_no_draft_batch_chunk_prefix_or_thread_moves_a_bit_of_a_call(seed, monkeypatch, threads):
    rng = random.Random(seed)
    model = draw_setting(seed, rng, monkeypatch)
    [prompt] = tiny.unpadded(tiny.batch([rng.randint(30, 300)], seed))

    def logits(draft, prompts, config=None, **arguments):
        arguments |= {"max_new_tokens": 24, "output_logits": True}
        output = tiny.ahsd(model, draft, tiny.pad(prompts), 0, config, **arguments)
        assert (output.ahsd_stats.kernels, output.ahsd_stats.core_forward) == (core_name(), True)
        return torch.stack(output.logits)[:, prompts.index(prompt)]

    expected = logits(None, [prompt], {"lookup": False})
    drafts = [model, tiny.build("gpt2"), "self" if model.lm_head.weight.requires_grad else None]
    for draft in drafts:
        threads(rng.randint(1, 3))
        prompts = [
            prompt,
            *rng.sample([[*prompt[: rng.randint(25, 300)], 3], prompt[5:], [7]], rng.randint(0, 3)),
        ]
        rng.shuffle(prompts)
        found = logits(draft, prompts, prefill_chunk_size=rng.choice([None, 7, 40]))
        assert torch.equal(found, expected)


def scaled(function, factor):
    """A patch that wears the original's name."""

    @functools.wraps(function)
    def patch(*arguments, **options):
        result = function(*arguments, **options)
        return tuple(factor * r for r in result) if type(result) is tuple else factor * result

    return patch


def patch(owner, name):
    return lambda _, monkeypatch: monkeypatch.setattr(
        owner, name, scaled(getattr(owner, name), 0.99)
    )


def hook_everything(_, monkeypatch):
    def hook(module, inputs, output):
        return 0.9 * output if isinstance(module, modeling_llama.LlamaMLP) else None

    monkeypatch.setitem(nn.modules.module._global_forward_hooks, -1, hook)


def set_part(path, value):
    def change(model, _):
        parent, _, name = path.rpartition(".")
        setattr(model.model.layers[1].get_submodule(parent), name, value)

    return change


CHANGES = {
    "a class's forward": patch(modeling_llama.LlamaMLP, "forward"),
    "a helper": patch(modeling_llama, "apply_rotary_pos_emb"),
    "a helper's helper": patch(modeling_llama, "rotate_half"),
    "a global hook": hook_everything,
    "a hook": lambda model, _: model.model.norm.register_forward_hook(lambda *a: 0.99 * a[2]),
    "an activation": set_part("mlp.act_fn", nn.ReLU()),
    "torch's norm": set_part("input_layernorm", nn.RMSNorm(32)),
    "another family's norm": set_part("input_layernorm", Qwen3RMSNorm(32)),
    "a part left out": set_part("mlp", nn.Identity()),
    "an instance's forward": set_part("mlp.forward", torch.sin),
}
FOLLOWED = {
    "the attention's scale": set_part("self_attn.scaling", 0.1),
    "a norm's epsilon": set_part("input_layernorm.variance_epsilon", 0.5),
    "a new bias": set_part("mlp.up_proj.bias", nn.Parameter(torch.ones(48))),
    "a gain": lambda model, _: model.model.norm.weight.data[::2].neg_(),
    "fewer layers": lambda model, _: setattr(model.config, "num_hidden_layers", 1),
}


@pytest.mark.parametrize("int8", [False, True])
@pytest.mark.parametrize("name", CHANGES | FOLLOWED)
def test_a_change_under_a_trusted_forward_is_never_ignored(model, draft, name, int8, monkeypatch):
    if int8:
        hf_ahsd.pack_weights(model, "int8")
    arguments = {"inputs": tiny.batch([7]), "max_new_tokens": 16}
    assert tiny.ahsd(model, draft, **arguments).ahsd_stats.core_forward
    (CHANGES | FOLLOWED)[name](model, monkeypatch)
    stats = tiny.assert_equals_plain(model, draft, **arguments).ahsd_stats
    assert stats.core_forward == (name in FOLLOWED) == (stats.core_unused is None)


def as_transformers_own(monkeypatch, module, source):
    """Defines `later` inside one of transformers' modules, as a later release might."""
    monkeypatch.setattr(module, "later", None, raising=False)
    exec(source, vars(module))
    return module.later


@pytest.mark.parametrize("precision", ["bfloat16", "int8"])
def test_a_slight_change_in_a_later_transformers_is_noticed(precision, monkeypatch):
    model, draft = build("llama", precision), tiny.build()
    assert core_forward(model) and has_lean_form(draft)
    source = "def later(m, x): return 1.01 * m.down_proj(m.act_fn(m.gate_proj(x)) * m.up_proj(x))"
    later = as_transformers_own(monkeypatch, modeling_llama, source)
    monkeypatch.setattr(modeling_llama.LlamaMLP, "forward", later)
    assert suits_core(model)
    assert not (core_forward(model) or has_lean_form(draft))


@pytest.mark.parametrize("kind", ["mixtral", "gpt_neox"])
def test_slots_are_tried_even_on_a_tested_architecture(kind, monkeypatch):
    model = tiny.build(kind)
    rotary = type(model.base_model.rotary_emb)
    module = sys.modules[rotary.__module__]
    monkeypatch.setattr(module, "earlier", rotary.forward, raising=False)
    source = "def later(m, x, position_ids): return earlier(m, x, torch.arange(x.shape[1])[None])"
    monkeypatch.setattr(rotary, "forward", as_transformers_own(monkeypatch, module, source))
    with pytest.warns(UserWarning, match="failed a trial"):
        tiny.assert_equals_plain(model, None, tiny.batch([6]), max_new_tokens=9)


def test_the_model_itself_is_tried_too(model, monkeypatch):
    assert core_forward(model)
    monkeypatch.setattr(CoreForward, "__call__", lambda *_: [torch.ones(6, tiny.VOCABULARY)])
    assert core_forward(model)  # nothing has changed, so its trial stands
    model.model.layers[0].mlp.anything = 1
    assert core_forward(model) is None


def test_a_trial_leaves_the_random_stream_alone():
    model, before = tiny.build(rms_norm_eps=0.0123), torch.get_rng_state()
    assert core_forward(model)
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda model: model.model.norm.register_forward_hook(lambda *_: None), "on model.norm"),
        (lambda model: set_part("mlp.act_fn", nn.ReLU())(model, None), "the activation ReLU"),
        (lambda model: setattr(model.config, "model_type", "new"), "of LlamaForCausalLM"),
    ],
)
def test_the_statistics_say_why_the_core_is_unused(model, change, cause):
    change(model)
    stats = tiny.ahsd(model, None, tiny.batch([5]), max_new_tokens=2).ahsd_stats
    assert cause in stats.core_unused and stats.rows[0].core_unused == stats.core_unused


@pytest.mark.parametrize(
    ("kind", "rope", "context"),
    [
        ("llama", {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}, 512),
        ("llama", {"rope_type": "yarn"}, 64 * 32),
        ("gemma3_text", {"rope_type": "linear", "original_max_position_embeddings": None}, 512),
    ],
)
def test_a_context_is_scaled_only_once(kind, rope, context):
    rope = {"factor": 32.0, "original_max_position_embeddings": 64, "rope_theta": 1e4} | rope
    if kind == "gemma3_text":
        rope = {"full_attention": rope, "sliding_attention": {"rope_type": "default"}}
    assert model_info(tiny.build(kind, rope_parameters=rope)).context == context
