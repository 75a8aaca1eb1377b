"""Writes block_samples.zip with the heads' own references, which need an environment of their own.

That has z-lab's `dflash`, `speculators`, and a checkout of deepseek-ai/DeepSpec on its path.
z-lab's heads, which come first, need transformers 5.15. Run it again with 5.10 for the others.

Each head is fitted to a tiny target with its reference's forward.
Its reference's loop then gives the logits of each round, and how many tokens that round gained.
`speculators` has no such loop, so there each round is one block of its training forward.
"""

import contextlib
import copy
import json
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import dflash.model as zlab
import torch
from deepspec.eval.dspark.evaluator import Qwen3DSparkEvaluator
from deepspec.eval.eagle3.evaluator import Qwen3Eagle3Evaluator
from deepspec.modeling.dspark import gemma4 as dspark_gemma4
from deepspec.modeling.dspark import qwen3 as dspark_qwen3
from deepspec.modeling.eagle3 import gemma4 as eagle_gemma4
from deepspec.modeling.eagle3 import qwen3 as eagle_qwen3
from safetensors.torch import save_file
from speculators.config import SpeculatorsConfig, VerifierConfig
from speculators.models.dflash import DFlashDraftModel
from speculators.models.dflash2 import DFlash2DraftModel
from speculators.models.dspark import DSparkDraftModel
from speculators.proposals import GreedyTokenProposalConfig
from torch.nn import functional
from transformers import AutoModelForCausalLM, Gemma4TextConfig, Qwen3Config
from transformers.models.ernie4_5 import modeling_ernie4_5 as ernie

from tests.drafts.heads.make_samples import LENGTH, SHAPE, USED, VOCABULARY, made_up_text, train

OUTPUTS, BLOCK, MASK, PROMPT, NEW_TOKENS, STEPS = [1, 3, 4], 5, 1, 8, 20, 900
PERIOD = 5  # at most, so that two small layers can learn it
SLIDING = {"layer_types": ["sliding_attention", "full_attention"], "use_sliding_window": True}
SLIDING |= {"sliding_window": 6}
DFLASH2 = {"conv_kernel_size": 2, "conv_group_size": 8, "selector_rank": 8, "selector_top_k": 6}


class Arguments(dict):
    __getattr__ = dict.__getitem__


def layers(**settings):
    return Qwen3Config(**copy.deepcopy(SHAPE), num_hidden_layers=2, **settings)


def gemma4_config():
    rope = {"rope_type": "proportional", "partial_rotary_factor": 0.5, "rope_theta": 900.0}
    ropes = {"full_attention": rope, "sliding_attention": SHAPE["rope_parameters"]}
    own = {"global_head_dim": 16, "num_global_key_value_heads": 1, "attention_k_eq_v": True}
    own |= {"hidden_size_per_layer_input": 0, "final_logit_softcapping": 12.0}
    text = Gemma4TextConfig(**SHAPE | own | {"rope_parameters": ropes}, num_hidden_layers=8)
    return SimpleNamespace(model_type="gemma4", text_config=text)


@torch.no_grad()
def examples(target, rows):
    """Texts, the features that the heads read, and the target's choice after each token."""
    output = target(text := made_up_text(rows, PERIOD), output_hidden_states=True)
    features = torch.cat([output.hidden_states[at + 1] for at in OUTPUTS], -1)
    return text, features, output.logits.argmax(-1)


def one_block(target, rows=24):
    """The inputs of a block at a random anchor, its tokens as they are, and what follows each."""
    text, features, choices = examples(target, rows)
    anchor = int(torch.randint(PROMPT, LENGTH - BLOCK, ()))
    tokens = text[:, anchor : anchor + BLOCK]
    masked = tokens.where(torch.arange(BLOCK) == 0, MASK)
    positions = torch.arange(anchor + BLOCK).expand(rows, -1)
    return features[:, :anchor], masked, positions, tokens, choices[:, anchor : anchor + BLOCK]


def wrongness(logits, wanted):
    return functional.cross_entropy(logits.flatten(0, -2), wanted.flatten())


def doubt(confidence, logits, wanted):
    is_right = (logits.argmax(-1) == wanted).float()
    return functional.binary_cross_entropy_with_logits(confidence, is_right)


def shake(head):
    """Gains of 1 and kernels of 0 would hide a mistake in how they are read."""
    for name, weight in head.state_dict().items():
        if "norm" in name or "kernel" in name or "layer_scalar" in name:
            weight += 0.1 * torch.randn_like(weight) * (not name.startswith("verifier"))


@contextlib.contextmanager
def results_of(owner, name):
    results, function = [], getattr(owner, name)

    def noting(*arguments, **options):
        results.append(function(*arguments, **options))
        return results[-1]

    with mock.patch.object(owner, name, noting):
        yield results


def fit_zlab(target, folder, kind, config, **own):
    config.num_target_layers, config.architectures = 8, [kind.__name__]
    config.dflash_config = {"target_layer_ids": OUTPUTS, "mask_token_id": MASK} | own
    config.dflash_config["block_size"] = BLOCK
    head = kind(config)
    for name, weight in head.named_parameters():
        if name.endswith("base_kernel"):
            weight.data.copy_(torch.tensor([1.0, 0.0])[:, None])
    shake(head)
    selector = getattr(head, "candidate_selector", None)

    def loss():
        features, masked, positions, tokens, wanted = one_block(target)
        embedded = target.model.embed_tokens(masked) * own.get("input_embedding_scale", 1)
        states = head(positions, noise_embedding=embedded, target_hidden=features)[:, 1:]
        logits = head.compute_logits(states, target.lm_head)
        total = wrongness(logits, wanted[:, :-1])
        if selector is not None:
            fits = selector.predecessor_codebook(tokens[:, :-1]) * selector.hidden_projection(
                states
            )
            total += wrongness(logits + fits @ selector.successor_codebook.weight.T, wanted[:, :-1])
        return total

    train(head.parameters(), STEPS, loss)
    head.eval().save_pretrained(folder)

    def loop(prompt):
        with results_of(head, "compute_logits") as logits, results_of(torch, "einsum") as fits:
            with mock.patch.object(torch.cuda, "synchronize"):
                run = zlab.dflash_generate(
                    head, target, prompt[None], NEW_TOKENS + BLOCK, None, return_stats=True
                )
        slots = torch.cat(logits, 1)[0]
        if selector is not None:
            best, ids = slots.topk(selector.top_k, sorted=False)
            slots = torch.full_like(slots, -torch.inf).scatter(1, ids, best + torch.cat(fits))
        return run.acceptance_lengths, slots.split(BLOCK - 1), None

    return loop


def deepspec_loop(kind, head, target):
    evaluator = object.__new__(kind)
    evaluator.draft_model, evaluator.target_model = head.eval(), target
    evaluator.confidence_head_recorder = None
    evaluator.args = Arguments(temperature=0, confidence_threshold=0, max_new_tokens=NEW_TOKENS)

    def loop(prompt):
        is_eagle = kind is Qwen3Eagle3Evaluator
        with results_of(head, "compute_logits" if is_eagle else "sample_draft_tokens") as found:
            with results_of(evaluator, "_propose") as proposals:
                run = evaluator.generate_one_sample(input_ids=prompt[None], stop_token_ids=None)
        logits = torch.cat([each if is_eagle else each[1] for each in found], 1)[0].split(BLOCK)
        confidences = [getattr(each, "confidence_logits", None) for each in proposals]
        rated = None if confidences[0] is None else torch.cat(confidences).sigmoid()
        return run.acceptance_lengths, logits, rated

    return loop


def fit_dspark(target, folder, family, config, markov=None):
    arguments = Arguments(num_draft_layers=2, target_layer_ids=OUTPUTS, block_size=BLOCK)
    arguments |= {"mask_token_id": MASK, "num_anchors": 1, "confidence_head_with_markov": True}
    arguments |= {"markov_rank": 8 if markov else 0, "markov_head_type": markov}
    config = family.build_draft_config(
        config, Arguments(arguments, confidence_head_alpha=bool(markov))
    )
    config._attn_implementation = "sdpa"
    head = getattr(family, config.architectures[0])(config)
    shake(head)

    def loss():
        features, masked, positions, tokens, wanted = one_block(target)
        states = head._forward_backbone(
            position_ids=positions,
            noise_embedding=head.embed_tokens(masked),
            target_hidden_states=features,
        )
        logits = head.compute_logits(states)
        if not markov:
            return wrongness(logits, wanted)
        logits = head.markov_head.apply_block_logits(logits, token_ids=tokens, hidden_states=states)
        confidence = head.predict_confidence_step(states, tokens)
        return wrongness(logits, wanted) + doubt(confidence, logits, wanted)

    train(head.parameters(), STEPS, loss)
    head.save_pretrained(folder)
    return deepspec_loop(Qwen3DSparkEvaluator, head, target)


def fit_liquid(target, folder):
    """DeepSpec's head with RoPE on neighbouring channels, as ERNIE has it, in LiquidAI's config."""

    def interleaved(queries, keys, cos, sin):
        width = queries.shape[2]
        turned = ernie.apply_rotary_pos_emb(queries, queries, cos[:, -width:], sin[:, -width:])
        return turned[0], ernie.apply_rotary_pos_emb(keys, keys, cos, sin)[0]

    patch = mock.patch.object(dspark_qwen3.modeling, "apply_rotary_pos_emb", interleaved)
    loop = patch(fit_dspark)(target, folder, dspark_qwen3, deep(layers()), "vanilla")
    config = json.loads((path := Path(folder, "config.json")).read_text())
    nested = ("mask_token_id", "target_layer_ids", "num_target_layers")
    config["dflash_config"] = {name: config.pop(name) for name in nested}
    config |= {"architectures": ["Lfm2DSparkDraftModel"], "rope_is_neox_style": False}
    config["rope_theta"] = config.pop("rope_parameters")["rope_theta"]
    path.write_text(json.dumps(config, indent=1))
    return patch(loop)


def fit_eagle(target, folder, family, config):
    read = [0, 1, 3, 4, 5]
    arguments = Arguments(target_layer_ids=read, ttt_length=BLOCK, step_loss_decay=1)
    arguments |= {"draft_num_hidden_layers": 1, "target_model_name_or_path": "target"}
    config = family.build_draft_config(target_config=config, model_args=arguments)
    config._attn_implementation = "sdpa"
    head = getattr(family, config.architectures[0])(config)
    shake(head)

    def loss():
        with torch.no_grad():
            output = target(text := made_up_text(16, PERIOD), output_hidden_states=True)
        states = torch.cat([output.hidden_states[at + 1] for at in read], -1)
        total = 0
        for step in (1, 2, 3):  # each on the states of the one before, as when it drafts
            states = head(hidden_states=states[:, :-1], input_ids=text[:, step:])
            total += wrongness(head.compute_logits(states), output.logits[:, step:].argmax(-1))
        return total

    train(head.parameters(), 2 * STEPS, loss)
    head.save_pretrained(folder)
    return deepspec_loop(Qwen3Eagle3Evaluator, head, target)


def fit_speculators(target, folder, kind, layer, **own):
    layer._attn_implementation = "eager"
    about = SpeculatorsConfig(
        algorithm=folder.removeprefix("speculators-"),
        proposal_methods=[GreedyTokenProposalConfig(speculative_tokens=3)],
        default_proposal_method="greedy",
        verifier=VerifierConfig(name_or_path="target", architectures=["LlamaForCausalLM"]),
    )
    own = {"draft_vocab_size": VOCABULARY, "block_size": BLOCK, "mask_token_id": MASK} | own
    own |= {"aux_hidden_state_layer_ids": [at + 1 for at in OUTPUTS]}
    head = kind(kind.config_class(transformer_layer_config=layer, speculators_config=about, **own))
    ids = USED if head.use_draft_vocab else torch.arange(VOCABULARY)
    head.load_vocab_mappings(
        torch.isin(torch.arange(VOCABULARY), ids), ids - torch.arange(len(ids))
    )
    head.load_verifier_weights()
    shake(head)
    first = 0 if head.config.sample_from_anchor else 1
    module = sys.modules[kind.__module__]

    def blocks(text, features, anchors):
        """[anchors, slots, tokens] and the confidences, with each block's tokens as in `text`."""
        rows, length = text.shape
        documents = torch.arange(rows).repeat_interleave(length)[None]
        positions = torch.arange(length).repeat(rows)[None]
        inputs = features.flatten(0, 1)[None], text.view(1, -1), torch.ones_like(documents)
        unused = torch.zeros(1, rows * length, SHAPE["hidden_size"])
        chosen = anchors, torch.ones_like(anchors).bool()
        with (
            mock.patch("speculators.models.dflash.core.select_anchors", return_value=chosen),
            mock.patch.object(module, "compute_metrics", return_value=(0, 0)) as metrics,
            results_of(head, "_backbone_forward") as backbone,
        ):
            head(*inputs, unused, documents, positions, max_anchors=len(anchors))
        states, logits, *_, cells = backbone[0]
        confidence = None
        if kind is DSparkDraftModel:
            logits, _, confidence = metrics.call_args.args[:3]
            confidence = confidence.view(-1, BLOCK)[:, first:]
        if kind is DFlash2DraftModel:
            previous = head._predecessor_ids(inputs[1], cells).view(1, -1)
            count = VOCABULARY if head.training else None
            best, scores = head.candidate_selector.select(logits, states, previous, count)
            logits = torch.full_like(logits, -torch.inf).scatter(2, best, scores)
        return logits.view(len(anchors), BLOCK, -1)[:, first:], confidence

    def loss():
        text, features, choices = examples(target, 8)
        anchors = torch.randint(PROMPT, LENGTH - BLOCK, (8, 4)) + LENGTH * torch.arange(8)[:, None]
        logits, confidence = blocks(text, features, anchors.flatten())
        wanted = choices.flatten()[anchors.view(-1, 1) + torch.arange(BLOCK - first)]
        wanted = torch.searchsorted(ids, wanted)
        total = wrongness(logits, wanted)
        return total if confidence is None else total + doubt(confidence, logits, wanted)

    train(head.train().parameters(), STEPS, loss)
    head.eval().save_pretrained(folder)

    def loop(prompt):
        answer = target.generate(prompt[None], max_new_tokens=NEW_TOKENS + 2 * BLOCK)
        states = target(answer, output_hidden_states=True).hidden_states
        features = torch.cat([states[at + 1] for at in OUTPUTS], -1)
        anchor, gains, all_logits, confidences = PROMPT, [], [], []
        while anchor < PROMPT + NEW_TOKENS:
            text, slots = answer.clone(), range(anchor + 1, anchor + 1 + BLOCK - first)
            for slot, at in enumerate(slots):
                [logits], confidence = blocks(text, features, torch.tensor([anchor]))
                text[0, at] = ids[logits[slot].argmax()]
            gains.append(1 + int((text == answer)[0, slots].cumprod(0).sum()))
            all_logits.append(torch.full((len(slots), VOCABULARY), -torch.inf))
            all_logits[-1][:, ids] = logits
            confidences += [] if confidence is None else [confidence.sigmoid()]
            anchor += gains[-1]
        return gains, all_logits, torch.cat(confidences) if confidences else None

    return loop


def deep(config):
    """As a target's config, from which DeepSpec makes a head's."""
    config.num_hidden_layers, config.layer_types = 8, ["full_attention"] * 8
    return config


SCALED = {"input_embedding_scale": 2.0, "output_multiplier": 1.5, "final_logit_softcapping": 15.0}
HEADS = {
    "zlab-dflash": (fit_zlab, zlab.DFlashDraftModel, layers(**SLIDING)),
    "zlab-dflash2": (
        fit_zlab,
        zlab.DFlash2DraftModel,
        layers(**SLIDING, is_causal=False),
        DFLASH2 | SCALED,
    ),
    "deepspec-dflash": (fit_dspark, dspark_qwen3, deep(layers())),
    "deepspec-dspark": (fit_dspark, dspark_qwen3, deep(layers()), "vanilla"),
    "deepspec-dspark-gemma4": (fit_dspark, dspark_gemma4, gemma4_config(), "rnn"),
    "deepspec-eagle3": (fit_eagle, eagle_qwen3, deep(layers())),
    "deepspec-eagle3-gemma4": (fit_eagle, eagle_gemma4, gemma4_config()),
    "liquid-dspark": (fit_liquid,),
    "speculators-dflash": (fit_speculators, DFlashDraftModel, layers(**SLIDING)),
    "speculators-dflash2": (fit_speculators, DFlash2DraftModel, layers(**SLIDING), DFLASH2),
    "speculators-dspark": (
        fit_speculators,
        DSparkDraftModel,
        layers(attention_bias=True),
        {"draft_vocab_size": len(USED), "markov_rank": 8, "markov_head_type": "gated"},
    ),
}


def make(name, target, prompts):
    fit, *arguments = HEADS[name]
    options = arguments.pop() if arguments and isinstance(arguments[-1], dict) else {}
    torch.manual_seed(0)
    loop, expected, gains = fit(target, name, *arguments, **options), {}, []
    for number, prompt in enumerate(prompts):
        with torch.no_grad():
            gained, logits, confidences = loop(prompt)
        # The last rounds differ in how each loop cuts its block down to the tokens that are left.
        whole = int((torch.tensor(gained).cumsum(0) < NEW_TOKENS - BLOCK).sum()) + 1
        expected[f"gains.{number}"] = torch.tensor(gained[:whole])
        expected[f"logits.{number}"] = torch.stack(logits[:whole])
        if confidences is not None:
            expected[f"confidences.{number}"] = confidences[:whole].clone()
        gains += gained[:whole]
    print(name, sum(gains) / len(gains), "tokens a pass:", gains, flush=True)
    assert sum(gains) >= 3 * len(gains)
    save_file(expected | {"prompts": prompts}, f"{name}/expected.safetensors")
    for code in Path(name).glob("*.py"):
        code.unlink()


def main():
    """It works in the current folder, and goes on from the heads that are there."""
    here = Path(__file__).resolve().parent
    shutil.unpack_archive(here / "samples.zip", "eagle")
    shutil.copytree("eagle/target", "target", dirs_exist_ok=True)
    torch.manual_seed(1)
    prompts = made_up_text(4, PERIOD)[:, :PROMPT].clone()
    target = AutoModelForCausalLM.from_pretrained("target").requires_grad_(False)
    for name in HEADS:
        if not Path(name, "expected.safetensors").exists():
            make(name, target, prompts)
    shutil.rmtree("eagle"), shutil.rmtree("target")
    shutil.make_archive(str(here / "block_samples"), "zip")


if __name__ == "__main__":
    main()
