"""Batches of prompts of like length, for a `DataLoader`."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from hf_ahsd.config import check_count
from hf_ahsd.executor.prompt import input_device
from hf_ahsd.support.tokens import left_pad

T = TypeVar("T")


def pad_prompts(
    model: PreTrainedModel, prompts: Sequence[Sequence[int]], pad_token: int
) -> dict[str, Tensor]:
    """The inputs for `generate`, on the model's device."""
    if model.config.is_encoder_decoder:  # an encoder counts positions from the left
        ids, mask = (each.flip(1) for each in left_pad([p[::-1] for p in prompts], pad_token))
    else:
        ids, mask = left_pad(prompts, pad_token)
    return {
        "input_ids": ids.to(input_device(model)),
        "attention_mask": mask.to(input_device(model)),
    }


class Batch(dict[str, Any]):
    """The inputs of `generate`. The rows' other columns can be looked up by name too."""

    def __init__(self, *inputs: Any, columns: dict[str, list[Any]] | None = None) -> None:
        super().__init__(*inputs)
        self.columns = columns or {}

    def __missing__(self, name: str) -> list[Any]:
        return self.columns[name]


class LengthBucketCollator:
    """Left-pads `input_ids`, and gives the batch sampler that keeps the padding small.

        collator = LengthBucketCollator(tokenizer, batch_size=8, max_tokens=4096)
        sampler = collator.sampler(dataset)
        loader = DataLoader(dataset, batch_sampler=sampler, collate_fn=collator)
        results = sampler.restore(result for batch in loader for result in run(batch))

    `max_tokens` caps the rows of a batch times its padded length.
    """

    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, batch_size: int = 8, max_tokens: int | None = None
    ) -> None:
        check_count("batch_size", batch_size)
        if max_tokens is not None:
            check_count("max_tokens", max_tokens)
        pad = tokenizer.eos_token_id if tokenizer.pad_token_id is None else tokenizer.pad_token_id
        if pad is None:
            raise ValueError("The tokenizer has no pad or end token. Set `tokenizer.pad_token`.")
        self._pad_token_id = pad
        self._batch_size = batch_size
        self._max_tokens = max_tokens

    def __call__(self, examples: Sequence[Mapping[str, Any]]) -> Batch:
        ids, mask = left_pad([_prompt(example) for example in examples], self._pad_token_id)
        inputs = {"input_ids": ids, "attention_mask": mask}
        names = dict.fromkeys(name for each in examples for name in each if name not in inputs)
        columns = {name: [example.get(name) for example in examples] for name in names}
        return Batch(inputs, columns=columns)

    def sampler(self, dataset: Iterable[Mapping[str, Any]]) -> "LengthBucketSampler":
        lengths = [len(_prompt(example)) for example in dataset]
        batches: list[list[int]] = []
        room = 0
        for index, length in sorted(enumerate(lengths), key=lambda item: -item[1]):
            if length == 0:
                raise ValueError(f"Row {index} has no tokens.")
            if room == 0:  # the first row of a batch is its longest
                fitting = self._max_tokens // length if self._max_tokens else self._batch_size
                if fitting == 0:
                    raise ValueError(
                        f"Row {index} has {length} tokens, more than "
                        f"max_tokens={self._max_tokens}. Raise the cap or shorten the row."
                    )
                room = min(self._batch_size, fitting)
                batches.append([])
            batches[-1].append(index)
            room -= 1
        return LengthBucketSampler(batches)


class LengthBucketSampler(list[list[int]]):
    """The row indices of each batch, longest rows first."""

    def restore(self, results: Iterable[T]) -> list[T]:
        """Put results that come in the loader's order back in the data set's order.

        Each row may have several in a row, as `num_return_sequences` gives them.
        """
        order, found = [index for batch in self for index in batch], list(results)
        samples = max(len(found) // max(len(order), 1), 1)
        if len(found) != samples * len(order):
            raise ValueError(
                f"Expected as many results for each of {len(order)} rows: {len(found)}."
            )
        return [found[at] for at in sorted(range(len(found)), key=lambda at: order[at // samples])]


def _prompt(example: Mapping[str, Any]) -> Tensor:
    if "input_ids" not in example:
        raise ValueError(f"The rows have no `input_ids`, only {list(example)}. Tokenize them.")
    ids = torch.as_tensor(example["input_ids"], dtype=torch.long)
    mask = example.get("attention_mask")
    return ids if mask is None else ids[torch.as_tensor(mask, dtype=torch.bool)]
