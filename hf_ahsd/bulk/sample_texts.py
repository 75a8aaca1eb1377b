"""Lets a model write at random, which gives int4 the text that it is fitted to."""

from collections.abc import Iterator, Mapping
from typing import Any

from hf_ahsd.bulk.job import BatchJob, Sample

_ROWS_AT_ONCE = 8  # more are no faster, and their keys and values take memory


def sample_texts(
    model: Any, texts: Mapping[int, list[int]], new_tokens: int
) -> Iterator[tuple[int, list[int]]]:
    """Goes on from each text with the seed that is its key, sampling the whole distribution."""
    arguments: dict[str, Any] = {
        "do_sample": True,
        "top_k": 0,
        "eos_token_id": None,
        "max_new_tokens": new_tokens,
    }
    arguments["ahsd_config"] = {"lookup": False}
    job = BatchJob(model, _ROWS_AT_ONCE, arguments, keeps_prefixes=False)
    samples = [Sample(number, text, seed) for number, (seed, text) in enumerate(texts.items())]
    for sample, result in job.run(samples):
        if result.error is not None:
            raise ValueError(f"The model cannot write sample text: {result.error}")
        yield sample.seed, result.tokens
