"""The reference pair in int8 with more threads than cores, and on the core's own pool."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch

import hf_ahsd
from eval.common import Tally, load, parser, rotated, spec_bench
from hf_ahsd.kernels import library
from hf_ahsd.support import cpus

GROUPS, NEW_TOKENS, TOO_MANY = ("chat", "math_reasoning", "qa", "translation"), 48, 16


@contextlib.contextmanager
def too_many_threads(are_fitted: bool) -> Iterator[None]:
    before, fitting = torch.get_num_threads(), cpus.fitting_threads
    torch.set_num_threads(TOO_MANY)
    with mock.patch.object(cpus, "fitting_threads", fitting if are_fitted else lambda: TOO_MANY):
        yield
    torch.set_num_threads(before)


def main() -> None:
    options = parser(__doc__).parse_args()
    model, draft, tokenizer = load(options)
    hf_ahsd.pack_weights(model, precision="int8")
    groups = spec_bench(options.data, tokenizer)
    contenders: dict[str, Any] = {
        "a thread for each core": contextlib.nullcontext,
        "the core's own pool": lambda: mock.patch.object(library._openmp, "launch", None),
        f"{TOO_MANY} threads": lambda: too_many_threads(are_fitted=True),
        f"{TOO_MANY} threads, not fitted": lambda: too_many_threads(are_fitted=False),
    }

    def write(name: str, prompt: list[int], limit: int) -> int:
        arguments = {"assistant_model": draft, "max_new_tokens": limit, "progress": False}
        with contenders[name]():
            return len(hf_ahsd.generate_batch(model, [prompt], **arguments)[0].tokens)

    for name in contenders:
        write(name, groups["qa"][-1][-8:], 8)
    tally = Tally(options)
    for turn, prompt in enumerate(groups[name][at] for at in range(2) for name in GROUPS):
        for name in rotated(list(contenders), turn):
            tally.time("cores", name, functools.partial(write, name, prompt, NEW_TOKENS))
    tally.report()


if __name__ == "__main__":
    main()
