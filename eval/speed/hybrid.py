"""A Mamba-2 hybrid against a dense model of as many weights: random ones, in int8, with no guesses.

The hybrid has the layers of Granite 4.0 H Micro, but only ten of them.
"""

import functools
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM

import hf_ahsd
from eval.common import Tally, parser, rotated
from eval.speed.block_head import random_weights

SHAPE = {"hidden_size": 2048, "num_hidden_layers": 10, "num_attention_heads": 32}
SHAPE |= {"num_key_value_heads": 8, "vocab_size": 32768, "eos_token_id": None}
HYBRID = {
    "layer_types": ["linear_attention"] * 5 + ["full_attention"] + ["linear_attention"] * 4,
    "shared_intermediate_size": 8192,
    "num_local_experts": 0,
    "mamba_n_heads": 64,
    "mamba_d_head": 64,
    "mamba_d_state": 128,
}
DENSE = {"intermediate_size": 10496}
#: The tokens of the prompt, and those of the answer.
CASES = {"decoding": (8, 48), "prompt and answer": (256, 32)}
RUNS = 5


def random_model(kind: str, settings: dict[str, Any]) -> Any:
    config = AutoConfig.for_model(kind, **SHAPE, **settings)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    shapes = {name: each.shape for name, each in model.state_dict().items()}
    weights = {
        name: random_weights(*shape[:1], *shape[1:][-1:]).view(shape)
        for name, shape in shapes.items()
    }
    model.load_state_dict(weights, assign=True)
    if model.model.rotary_emb is not None:
        model.model.rotary_emb = type(model.model.rotary_emb)(config)
    hf_ahsd.pack_weights(model.eval(), precision="int8")
    return model


def write(model: Any, prompt: int, answer: int) -> int:
    ids = torch.arange(1, prompt + 1)[None]
    hf_ahsd.generate(model, ids, max_new_tokens=answer, ahsd_config={"lookup": False})
    return answer


def main() -> None:
    arguments = parser(__doc__)
    arguments.set_defaults(model=None, draft=None)
    tally = Tally(arguments.parse_args())
    models = {
        "dense": random_model("llama", DENSE),
        "hybrid": random_model("granitemoehybrid", HYBRID),
    }
    tally.results["million weights"] = {
        name: round(x.num_parameters() / 1e6) for name, x in models.items()
    }
    for model in models.values():
        write(model, 4, 2)
    for case, sizes in CASES.items():
        for turn in range(RUNS):
            for name in rotated(list(models), turn):
                tally.time(case, name, functools.partial(write, models[name], *sizes))
    tally.report()


if __name__ == "__main__":
    main()
