"""Reading a prompt in int8: against the CPU's peak, with the draft, and against another release."""

import functools
import time
from pathlib import Path

import torch

import hf_ahsd
from eval.common import Tally, load, parser, rotated
from eval.runtimes.contenders import Release
from eval.speed.long_prompts import long_prompt
from hf_ahsd.drafts.abridged import AbridgedRunner
from hf_ahsd.drafts.sources.resolve import resolve_source
from hf_ahsd.executor.model.info import model_info
from hf_ahsd.executor.runners.base import ForwardRequest, NewRow
from hf_ahsd.executor.runners.slots import SlotRunner
from hf_ahsd.kernels.timings.timing import peak_products

LENGTH = 700
SUSTAINED = 30_000  # million products for each thread, so that no lucky moment sets the peak


def products_in(model: torch.nn.Module, length: int) -> int:
    """Those of the layers. Past the last keys and values, only the last token goes on."""
    layer = model.model.layers[0]
    sizes = {name: x.weight.numel() for name, x in layer.named_modules() if name.endswith("_proj")}
    before_attention = sum(sizes[f"self_attn.{name}_proj"] for name in "qkv")
    return length * ((model_info(model).layers - 1) * sum(sizes.values()) + before_attention)


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--release", type=Path, help="a checkout of another release")
    arguments.add_argument("--turns", type=int, default=6)
    options = arguments.parse_args()
    tally, (model, draft, tokenizer) = Tally(options), load(options)
    hf_ahsd.pack_weights(model, precision="int8")
    ids = torch.tensor([prompt := long_prompt(options, tokenizer, LENGTH)])
    forward = resolve_source(draft).forward(model, hf_ahsd.AHSDConfig())
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "max_new_tokens": 1}

    def drafts_reading() -> float:
        """The seconds in which the draft reads the prompt, and makes its first guess."""
        reader, start = AbridgedRunner(SlotRunner(forward, 1)), time.perf_counter()
        reader.admit([NewRow(0, prompt)])
        reader.forward([ForwardRequest(0, prompt)])
        return time.perf_counter() - start

    contenders = {"target": functools.partial(hf_ahsd.generate, model, **inputs)}
    if options.release:
        contenders["release"] = functools.partial(
            Release(options.release, options).generate, "int8", **inputs
        )
    for run in (*contenders.values(), drafts_reading):
        run()
    peaks = tally.results["machine"].setdefault("peak products a second", [])
    drafts_seconds = tally.results["machine"].setdefault("draft's seconds", [])
    for turn in range(len(peaks), options.turns):
        for name in rotated(list(contenders), turn):
            tally.time("prefill", name, lambda run=contenders[name]: (run(), LENGTH)[1])
        drafts_seconds.append(drafts_reading())
        peaks.append(peak_products(SUSTAINED))
        tally.save()
    tally.report()
    seconds = sum(tally.results["prefill"]["target"]["seconds"])
    share = len(peaks) * products_in(model, LENGTH) / seconds / (sum(peaks) / len(peaks))
    print(f"{share:.0%} of the peak. The draft adds {sum(drafts_seconds) / seconds:.1%}.")


if __name__ == "__main__":
    main()
