"""Writes samples.zip with the `speculators` package, which needs an environment of its own.

It trains a tiny target on made-up text, and a head for it with that package's model and loss. It
also saves heads with random weights and other options, and the logits that the package gives each.
"""

import contextlib
import json
import shutil
import tempfile
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from speculators.config import SpeculatorsConfig, VerifierConfig
from speculators.convert.eagle.eagle3_converter import Eagle3Converter
from speculators.losses import resolve_loss_config
from speculators.models.eagle3 import Eagle3DraftModel, Eagle3SpeculatorConfig
from speculators.models.eagle3.data import shift_batch
from speculators.proposals import GreedyTokenProposalConfig
from transformers import LlamaConfig, LlamaForCausalLM, Qwen3Config

VOCABULARY, USED, LAYERS, LENGTH = 48, torch.arange(2, 48, 3), [2, 4, 5], 32
SHAPE = {"hidden_size": 32, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8}
SHAPE |= {"vocab_size": VOCABULARY, "intermediate_size": 64, "rms_norm_eps": 1e-5}
SHAPE |= {"rope_parameters": {"rope_type": "default", "rope_theta": 500.0}}
SHAPE |= {"bos_token_id": None, "eos_token_id": None, "max_position_embeddings": 512}


def made_up_text(rows, longest_period=10):
    """A few tokens over and over. One layer finds its place in them only by the features."""
    order, period = (
        torch.rand(rows, len(USED)).argsort(),
        torch.randint(3, longest_period + 1, (rows, 1)),
    )
    return USED[order.gather(1, torch.arange(LENGTH) % period)]


def train(parameters, steps, loss):
    optimizer = torch.optim.AdamW([each for each in parameters if each.requires_grad], 5e-3)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 5e-3, total_steps=steps)
    for _ in range(steps):
        optimizer.zero_grad()
        (value := loss()).backward()
        torch.nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 1)
        optimizer.step(), schedule.step()
    print("loss", value.item())


@torch.no_grad()
def as_batch(target, text, layers):
    """The rows end to end, as the package's trainer packs them."""
    last = []
    with target.model.norm.register_forward_pre_hook(lambda _, inputs: last.extend(inputs)):
        states = [*target(text, output_hidden_states=True).hidden_states[:-1], *last]
    features, length = torch.cat([states[at] for at in layers], -1), text.shape[1]
    common = {
        "loss_mask": torch.ones(length, dtype=torch.bool),
        "position_ids": torch.arange(length),
    }
    rows = [
        shift_batch(
            {"input_ids": ids, "hidden_states": own, "verifier_last_hidden_states": end}
            | {"lengths": torch.tensor([length]), **common}
        )
        for ids, own, end in zip(text, features, last[0], strict=True)
    ]
    batch = {
        key: torch.cat([row[key] for row in rows])[None] for key in rows[0] if key != "lengths"
    }
    return batch | {"document_ids": torch.arange(len(text)).repeat_interleave(length - 1)[None]}


def new_head(layer, **options):
    layer._attn_implementation = "eager"
    verifier = VerifierConfig(name_or_path="target", architectures=["LlamaForCausalLM"])
    about = SpeculatorsConfig(
        algorithm="eagle3",
        proposal_methods=[GreedyTokenProposalConfig(speculative_tokens=3)],
        default_proposal_method="greedy",
        verifier=verifier,
    )
    options = {"draft_vocab_size": len(USED), "eagle_aux_hidden_state_layer_ids": LAYERS} | options
    config = Eagle3SpeculatorConfig(
        transformer_layer_config=layer, speculators_config=about, **options
    )
    head = Eagle3DraftModel(config)
    head.load_vocab_mappings(
        torch.isin(torch.arange(VOCABULARY), USED), USED - torch.arange(len(USED))
    )
    head.load_verifier_weights()
    return head


@torch.no_grad()
def logits_of_three_steps(head, target, text):
    steps, batch = [], as_batch(target, text, head.config.eagle_aux_hidden_state_layer_ids)
    del batch["verifier_last_hidden_states"]
    with head.lm_head.register_forward_hook(lambda *call: steps.append(call[2][0])):
        head(**batch, ttt_steps=3)
    return torch.stack(steps)


def write_flat(head):
    """The other format, with no embedding and no layer ids. The package converts it back."""
    layer = head.config.transformer_layer_config
    config = {name: getattr(layer, name) for name in SHAPE if name != "rope_parameters"}
    config |= {
        "architectures": ["LlamaForCausalLMEagle3"],
        "model_type": "llama",
        "rope_theta": 500.0,
    }
    config |= {"num_hidden_layers": 1, "draft_vocab_size": len(USED), "torch_dtype": "float32"}
    weights = head.state_dict().items()
    kept = {
        k.replace("layers.0.", "midlayer."): v
        for k, v in weights
        if not k.startswith(("verifier", "embed"))
    }
    Path("flat").mkdir()
    Path("flat/config.json").write_text(json.dumps(config, indent=1))
    torch.save(kept, "flat/pytorch_model.bin")
    with tempfile.TemporaryDirectory() as converted:
        Eagle3Converter().convert("flat", converted, "target", validate=False)
        config = Eagle3SpeculatorConfig.from_pretrained(converted)
        config.transformer_layer_config._attn_implementation = "eager"
        config.eagle_aux_hidden_state_layer_ids = LAYERS
        again = Eagle3DraftModel(config)
        again.load_state_dict(load_file(f"{converted}/model.safetensors"), strict=False)
    again.load_verifier_weights()
    return again


def main():
    torch.manual_seed(0)
    target = LlamaForCausalLM(LlamaConfig(**SHAPE, num_hidden_layers=8))
    train(target.parameters(), 1200, lambda: target(text := made_up_text(16), labels=text).loss)
    target.eval().save_pretrained("target")

    layer = LlamaConfig(**SHAPE, num_hidden_layers=1)
    heads = {"trained": new_head(layer, norm_before_residual=True)}
    losses = resolve_loss_config("kl_div", "eager")
    train(
        heads["trained"].parameters(),
        1800,
        lambda: heads["trained"](**as_batch(target, made_up_text(8), LAYERS), loss_config=losses)[
            1
        ],
    )
    kinds = {"layer_types": ["sliding_attention", "full_attention"], "use_sliding_window": True}
    deeper = Qwen3Config(**SHAPE, num_hidden_layers=2, sliding_window=64, **kinds)
    heads["plain"] = new_head(layer)
    heads["input_norm"] = new_head(layer, norm_before_fc=True, draft_vocab_size=VOCABULARY)
    heads["qwen3"] = new_head(
        deeper, fc_norm=True, norm_output=True, eagle_aux_hidden_state_layer_ids=[0, 8]
    )
    for name, head in heads.items():
        for weight in head.parameters() if name != "trained" else ():
            weight.data += 0.2 * torch.randn_like(weight) * weight.requires_grad
        head.save_pretrained(name)
    heads["flat"] = write_flat(heads["plain"])
    text = made_up_text(1)[:, :12]
    expected = {name: logits_of_three_steps(head, target, text) for name, head in heads.items()}
    save_file(
        expected | {"text": text[0], "prompts": made_up_text(8)[:, :12].clone()},
        "expected.safetensors",
    )
    for code in Path().glob("*/*.py"):
        code.unlink()
    shutil.rmtree("plain")
    shutil.make_archive(str(Path(__file__).resolve().with_name("samples")), "zip")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        main()
