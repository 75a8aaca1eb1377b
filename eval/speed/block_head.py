"""Times a DSpark head of the published shape on a Qwen3-4B shape, in int8, with random weights.

A step is the head's pass and its whole chain of seven guesses. With a text of common tokens the
head scores only the likely ones, and with one of rare tokens it scores them all.
"""

import json
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, Qwen3Config

import hf_ahsd
from eval.common import Tally, parser
from hf_ahsd.drafts.heads.block_runner import BlockRunner
from hf_ahsd.drafts.proposers.block_head import BlockProposer
from hf_ahsd.executor.forward.core import CoreForward

HIDDEN, MLP, HEADS, KEY_HEADS, HEAD_SIZE, VOCABULARY, RANK = 2560, 9728, 32, 8, 128, 151936, 256
SHAPE = {
    "hidden_size": HIDDEN,
    "intermediate_size": MLP,
    "num_attention_heads": HEADS,
    "num_key_value_heads": KEY_HEADS,
    "head_dim": HEAD_SIZE,
    "vocab_size": VOCABULARY,
}
PROMPT, NEW_TOKENS = 700, 8
TEXTS = {"common tokens": (0, 2**15), "rare tokens": (2**16, VOCABULARY)}


def random_weights(*shape: int) -> torch.Tensor:
    """A few random rows over and over, since drawing billions of numbers takes minutes."""
    if len(shape) == 1:
        return torch.ones(shape, dtype=torch.bfloat16)
    rows = (0.02 * torch.randn(257, shape[1])).bfloat16()
    return rows[torch.randint(len(rows), shape[:1])]


def random_target() -> Any:
    config = Qwen3Config(**SHAPE, num_hidden_layers=36, tie_word_embeddings=True)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.load_state_dict(
        {name: random_weights(*each.shape) for name, each in model.state_dict().items()},
        assign=True,
    )
    model.tie_weights()
    model.model.rotary_emb = type(model.model.rotary_emb)(config)
    hf_ahsd.pack_weights(model.eval(), precision="int8")
    return model


def random_head(folder: Path) -> Any:
    shapes = {"fc": (HIDDEN, 5 * HIDDEN), "hidden_norm": (HIDDEN,), "norm": (HIDDEN,)}
    shapes |= dict.fromkeys(("embed_tokens", "lm_head"), (VOCABULARY, HIDDEN))
    shapes |= {f"markov_head.markov_w{at}": (VOCABULARY, RANK) for at in (1, 2)}
    shapes |= {"confidence_head.proj": (1, HIDDEN + RANK)}
    layer = {f"self_attn.{x}_proj": (KEY_HEADS * HEAD_SIZE, HIDDEN) for x in "kv"}
    layer |= {"self_attn.q_proj": (HEADS * HEAD_SIZE, HIDDEN), "mlp.down_proj": (HIDDEN, MLP)}
    layer |= {"self_attn.o_proj": (HIDDEN, HEADS * HEAD_SIZE)}
    layer |= {f"mlp.{x}_proj": (MLP, HIDDEN) for x in ("gate", "up")}
    layer |= {f"self_attn.{x}_norm": (HEAD_SIZE,) for x in "qk"}
    layer |= {f"{x}_layernorm": (HIDDEN,) for x in ("input", "post_attention")}
    shapes |= {f"layers.{at}.{name}": shape for at in range(5) for name, shape in layer.items()}
    weights = {f"{name}.weight": random_weights(*shape) for name, shape in shapes.items()}
    save_file(weights, folder / "model.safetensors")
    config = {"architectures": ["Qwen3DSparkModel"], "num_hidden_layers": 5, "block_size": 7}
    config |= {"target_layer_ids": [1, 9, 17, 25, 33], "mask_token_id": 151669}
    (folder / "config.json").write_text(json.dumps(SHAPE | config))
    return hf_ahsd.load_draft(folder)


def timed(run: Callable[..., Any], note: Callable[..., None]) -> Callable[..., Any]:
    def running(*arguments: Any) -> Any:
        start = time.perf_counter()
        result = run(*arguments)
        note(1e3 * (time.perf_counter() - start), *arguments[1:])
        return result

    return running


def measure(model: Any, head: Any, ids: tuple[int, int]) -> dict[str, float]:
    """Rounds with the head alternate with passes of one token, in one call."""
    times: dict[str, list[float]] = defaultdict(list)

    def note_pass(milliseconds: float, lines: Any, _: Any) -> None:
        width = len(lines[0].places)
        times["target's prefill" if width > 8 else f"pass of {width}"].append(milliseconds)

    def note_step(milliseconds: float, draft_pass: Any) -> None:
        [(proposal, nodes)] = draft_pass.frontiers.items()
        if nodes == [0]:
            times["step"].append(0.0)
        times["step"][-1] += milliseconds
        if proposal.tree.depths[nodes[0]] == 6:  # so that the target's pass has one token
            proposal.pending.clear()
            draft_pass.frontiers.clear()

    def note_reading(milliseconds: float, _: Any) -> None:
        times["head's prefill"].append(milliseconds)

    with (
        mock.patch.object(CoreForward, "__call__", timed(CoreForward.__call__, note_pass)),
        mock.patch.object(BlockProposer, "propose", timed(BlockProposer.propose, note_step)),
        mock.patch.object(BlockRunner, "prefill", timed(BlockRunner.prefill, note_reading)),
    ):
        fixed = {"adaptive_blocks": False, "lookup": False}
        hf_ahsd.generate(
            model,
            torch.randint(*ids, (1, PROMPT)),
            assistant_model=head,
            ahsd_config=fixed,
            max_new_tokens=NEW_TOKENS + 8,
        )
    # The head reads the end of the prompt in its first step.
    first, *steps = times["step"][: NEW_TOKENS + 1]
    step, one_token = statistics.median(steps), statistics.median(times["pass of 1"])
    reading, prefill = sum(times["head's prefill"]) + first - step, sum(times["target's prefill"])
    return {
        "step, ms": round(step, 1),
        "target pass, ms": round(one_token, 1),
        "step against pass": round(step / one_token, 3),
        "target's prefill, ms": round(prefill),
        "added to prefill": round(reading / prefill, 3),
    }


def main() -> None:
    arguments = parser(__doc__)
    arguments.set_defaults(model=None, draft=None)
    tally, model = Tally(arguments.parse_args()), random_target()
    with tempfile.TemporaryDirectory() as folder:
        head = random_head(Path(folder))
        hf_ahsd.generate(
            model,
            torch.arange(20)[None],
            assistant_model=head,
            ahsd_config={"adaptive_blocks": False},
            max_new_tokens=4,
        )
        for name, ids in TEXTS.items():
            tally.results[name] = measure(model, head, ids)
            tally.save()
    tally.report()


if __name__ == "__main__":
    main()
