"""`hf_ahsd.generate_batch`: a result for each prompt, or several samples of each."""

import warnings
from typing import Any

from tqdm.auto import tqdm
from transformers import PreTrainedModel

from hf_ahsd.config import check_count
from hf_ahsd.frontend.bulk.job import BatchJob, BatchResult, Sample
from hf_ahsd.frontend.bulk.prompts import SpecialTokens, unpadded_prompts
from hf_ahsd.frontend.planning.settings import generation_setting
from hf_ahsd.frontend.routes.enable import current_handle
from hf_ahsd.quantize.usage import generating
from hf_ahsd.support.aliases import Keywords
from hf_ahsd.support.devices import execution_device, working_on

_NO_IDS = "The prompt is not a list of token ids."


def generate_batch(
    model: PreTrainedModel,
    prompts: Any,
    *,
    batch_size: int = 8,
    sort_by_length: bool = True,
    progress: bool = True,
    logprobs: bool = False,
    **arguments: Any,
) -> list[BatchResult]:
    """The results in input order, with `num_return_sequences` of them for each prompt.

    `prompts` are lists of token ids, a tokenizer's encoding or a tokenized data set, padded or not.
    A freed slot takes the next prompt at once. `arguments` are those of `hf_ahsd.generate`, and
    apply to each prompt as if it were alone. A bad prompt has its cause in its result's `error`.
    """
    if not isinstance(logprobs, bool):
        raise ValueError(f"logprobs must be True or False, not {logprobs!r}.")
    handle, mask = current_handle(model), arguments.pop("attention_mask", None)
    job = BatchJob(
        model,
        batch_size,
        arguments,
        defaults=handle.defaults if handle else None,
        sort_by_length=sort_by_length,
        logprobs=logprobs,
    )
    count = _samples_of_each(model, arguments)
    rows = unpadded_prompts(prompts, mask, SpecialTokens.of(model, arguments))
    if (names := arguments.get("adapter_names")) is not None:
        if isinstance(names, str) or len(names) not in (1, len(rows)):
            raise ValueError(
                f"adapter_names must list one name, or {len(rows)} for as many prompts."
            )
    first_seed = job.first_seed()
    samples = [
        Sample(number, row, first_seed + number * count + ordinal, ordinal)
        for number, row in enumerate(rows)
        if row is not None
        for ordinal in range(count)
    ]
    results = [BatchResult(error=_NO_IDS) for _ in range(len(rows) * count)]
    with working_on(execution_device(model)), generating(model):
        for sample, result in tqdm(job.run(samples), total=len(samples), disable=not progress):
            results[sample.number * count + sample.ordinal] = result
    if failed := [at for at, result in enumerate(results) if result.error is not None]:
        first = f"Prompt {failed[0] // count}: {results[failed[0]].error}"
        warnings.warn(
            f"{len(failed)} of {len(results)} results have an error. {first}", stacklevel=2
        )
    return results


def _samples_of_each(model: PreTrainedModel, arguments: Keywords) -> int:
    if (count := generation_setting(model, arguments, "num_return_sequences")) is None:
        return 1
    check_count("num_return_sequences", count)
    if count > 1 and not generation_setting(model, arguments, "do_sample"):
        raise ValueError("num_return_sequences needs do_sample=True, or all would be the same.")
    return int(count)
