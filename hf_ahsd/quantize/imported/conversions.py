"""Gives a checkpoint's tensors the model's names and layout, by transformers' own tables."""

import copy
import dataclasses
import functools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
)

from hf_ahsd.quantize.imported.stored import Stored, rearranged, row_numbers

#: Steps that move whole rows, unless they work on the last dimension.
_MOVE_ROWS = frozenset(
    "Chunk Concatenate ConcatenateRows MergeModulelist PermuteRows TiledToGroupedRows".split()
)


def converted(
    stored: Mapping[str, Stored], model: PreTrainedModel, transforms: Sequence[Any]
) -> dict[str, Stored]:
    """By the model's names. A tensor for which it has no place keeps its own."""
    renamings = [each for each in transforms if isinstance(each, WeightRenaming)]
    converters = [each for each in transforms if isinstance(each, WeightConverter)]
    by_pattern = {pattern: each for each in converters for pattern in each.source_patterns}
    own, found = model.state_dict(), {}
    groups: dict[str, list[tuple[str, Stored]]] = defaultdict(list)
    for key in sorted(stored, key=dot_natural_key):
        name, pattern = rename_source_key(key, renamings, converters, model.base_model_prefix, own)
        if name not in own:
            name, pattern = rename_source_key(key, [], [], model.base_model_prefix, own)
        if pattern is None:
            found[name] = stored[key]
        else:
            groups[name].append((pattern, stored[key]))
    for name, group in groups.items():
        patterns, sources = zip(*group, strict=True)
        found |= _Conversion(by_pattern[patterns[0]], name, patterns, sources, model).results()
    return found


@dataclasses.dataclass
class _Conversion:
    converter: Any
    name: str
    patterns: Sequence[str]
    sources: Sequence[Stored]
    model: PreTrainedModel

    def results(self) -> dict[str, Stored]:
        first = self.sources[0]
        try:
            empty = self._run([torch.empty(each.shape, device="meta") for each in self.sources])
        except RuntimeError as error:
            raise ValueError(
                f"The tensor {first.name} does not fit its siblings: {error}"
            ) from error
        moves_rows = all(type(each).__name__ in _MOVE_ROWS for each in self.converter.operations)
        widths = {x.shape[-1] for x in self.sources} | {x.shape[-1] for x in empty.values()}
        if moves_rows and len(widths) == 1 and all(len(x.shape) > 1 for x in self.sources):
            moved = self._run(row_numbers(self.sources))
            return {name: rearranged(self.sources, numbers) for name, numbers in moved.items()}
        return {
            name: Stored.whole(
                first.name,
                each.shape,
                functools.partial(self._floats, name),
                is_quantized=first.is_quantized,
                has_outputs_first=False,
            )
            for name, each in empty.items()
        }

    def _floats(self, name: str) -> Tensor:
        return self._run([each.floats() for each in self.sources])[name]

    def _run(self, tensors: Sequence[Tensor]) -> dict[str, Tensor]:
        converter = copy.deepcopy(self.converter)
        for pattern, source, tensor in zip(self.patterns, self.sources, tensors, strict=True):
            converter.add_tensor(self.name, source.name, pattern, lambda given=tensor: given)
        results = converter.convert(self.name, model=self.model, config=self.model.config)
        return {name: each[0] if isinstance(each, list) else each for name, each in results.items()}
