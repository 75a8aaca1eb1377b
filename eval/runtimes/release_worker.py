"""Serves exact mode from another release of hf_ahsd: one JSON request and answer a line."""

import functools
import json
import sys
from typing import Any

import torch
from transformers import AutoModelForCausalLM

import hf_ahsd


@functools.cache
def load(name: str, dtype: str, precision: str | None = None) -> Any:
    model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
    if precision:
        hf_ahsd.pack_weights(model, precision)
    return model


def main() -> None:
    target, draft, dtype, threads = sys.argv[1:]
    torch.set_num_threads(int(threads))
    print(json.dumps(hf_ahsd.__file__), flush=True)
    for line in sys.stdin:
        precision, inputs, arguments = json.loads(line)
        output = hf_ahsd.generate(
            load(target, dtype, precision),
            assistant_model=load(draft, dtype),
            max_divergence=0,
            **{name: torch.tensor(values) for name, values in inputs.items()},
            **arguments,
        )
        print(json.dumps(output.tolist()), flush=True)


if __name__ == "__main__":
    main()
