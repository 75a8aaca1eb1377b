"""The runner for any model whose cache can roll back: its own inputs, masks and cache."""

import contextlib
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.utils import ModelOutput

from hf_ahsd.executor.features import ColumnFeatures
from hf_ahsd.executor.kv.padded import self_attention
from hf_ahsd.executor.prompt import Prompt
from hf_ahsd.executor.runners.base import ForwardRequest, ModelRunner, Texts
from hf_ahsd.kernels.timings.float_products import faster_products
from hf_ahsd.support.aliases import Arguments, Keywords
from hf_ahsd.support.compat import next_inputs, record_past
from hf_ahsd.support.devices import upload_ids

# A recurrent layer keeps a whole state for each token of a pass. So a long stretch of committed
# text, such as a draft has to catch up on, is read in pieces.
_RECURRENT_PIECE, _ATTENTION_PIECE = 16, 512


@dataclass(eq=False)
class _Chain:
    """One row's tokens after its prompt."""

    prompt_length: int
    committed: list[int] = field(default_factory=list)
    #: What its columns of the cache hold: committed tokens, then guesses or padding.
    read: list[int] = field(default_factory=list)
    #: Whether it has had the logits after its committed tokens.
    is_answered: bool = False
    is_released: bool = False


class ChainRunner(ModelRunner):
    """Runs one chain of guesses a row, with all rows at one length.

    A row that is ahead of the others has its committed tokens rolled back with their guesses, and
    reads them again in the next pass. It starts from a prompt that the model has read.
    """

    def __init__(self, features: ColumnFeatures | None = None) -> None:
        self.features = features
        #: Further arguments for every pass, and what the latest one returned.
        self.overrides: Arguments = {}
        self.outputs: Any = None
        self._chains: dict[Hashable, _Chain] = {}
        #: The columns after the prompt that the cache holds, and those that can never roll back.
        self._columns = self._settled = 0

    def resume(self, prompt: Prompt, outputs: ModelOutput, rows: Mapping[Hashable, int]) -> None:
        if not prompt.cache.is_croppable:
            raise NotImplementedError(
                f"transformers {transformers.__version__} cannot roll its cache back, and a later "
                "release may"
            )
        self.outputs = outputs
        self._prompt, self._cache = prompt, prompt.cache
        self._inputs = {0: prompt.inputs}
        self._products = faster_products(prompt.model)
        self._pad_token = prompt.pad_token
        self._chains = {row: _Chain(length) for row, length in rows.items()}
        has_states = any(getattr(self._cache, "is_linear", ()))
        self._widest_catch_up = _RECURRENT_PIECE if has_states else _ATTENTION_PIECE
        record_past(self._cache)

    def length(self, row: Hashable) -> int:
        return self._chains[row].prompt_length + self._committed_columns()

    def forward(self, requests: Sequence[ForwardRequest]) -> list[Tensor]:
        new = [each for each in requests if not self._chains[each.row].is_answered]
        self.commit_accepted((each.row, each.text) for each in new)
        lines = {chain: chain.committed for chain in self._chains.values()}
        firsts = {}  # for each request, the column of its first logits
        for row, _, tree, nodes in requests:
            chain = self._chains[row]
            lines[chain] = chain.committed + (tree.path(nodes[-1]) if nodes else [])
            firsts[chain] = len(lines[chain]) - len(nodes) - (not chain.is_answered)
            chain.is_answered = True

        self._roll_back(min(*firsts.values(), *(self._agreeing(*each) for each in lines.items())))
        while self._committed_columns(unread=True) > (end := self._columns + self._widest_catch_up):
            self._run(lines, end, outputs=1)
            self._roll_back(end)
        first, end = min(firsts.values()), max(len(lines[chain]) for chain in firsts)
        logits = self._run(lines, end, end - first)
        return [logits[each][at - first : len(lines[each]) - first] for each, at in firsts.items()]

    def commit_accepted(self, texts: Texts) -> None:
        for row, text in texts:
            chain = self._chains[row]
            chain.committed, chain.is_answered = list(text[chain.prompt_length :]), False

    def release(self, row: Hashable) -> None:
        self._chains[row].is_released = True

    @property
    def has_started(self) -> bool:
        return bool(self._chains)

    def finish(self) -> Any:
        """The cache, with no guess left in it."""
        end = max(len(chain.committed) for chain in self._chains.values()) - 1
        self._roll_back(max(min(end, self._committed_columns()), 0))
        for layer in self_attention(self._cache).layers:
            if hasattr(layer, "record_past"):
                layer.record_past = False
        return self._cache

    def inputs_for(self, new_tokens: int) -> Keywords:
        """The masks and positions of a text this long, grown token by token as plain grows them."""
        model = self._prompt.model
        for known in range(max(self._inputs), new_tokens):
            self._inputs[known + 1] = next_inputs(model, self.outputs, self._inputs[known])
        return self._inputs[new_tokens] | {"cache": self._cache}

    def _agreeing(self, chain: _Chain, line: list[int]) -> int:
        """The first column that has to be read again for this line."""
        end = self._columns if chain.is_released else min(self._columns, len(line))
        line = self._padded(line, end)
        wrong = (at for at in range(self._settled, end) if chain.read[at] != line[at])
        return next(wrong, self._columns)

    def _committed_columns(self, unread: bool = False) -> int:
        """How far every row is committed. A last token is left out: logits have to follow it."""
        chains = self._chains.values()
        ends = [max(len(chain.committed) - 1, 0) for chain in chains if not chain.is_released]
        if not unread:
            ends += [self._agreeing(chain, chain.committed) for chain in chains]
        return min(ends)

    def _roll_back(self, columns: int) -> None:
        committed = self._committed_columns()
        if columns >= self._columns > committed:
            return  # a draft goes on from its own guesses
        # Sliding and recurrent layers forget their past at a crop, so no later one can go deeper.
        if any(hasattr(layer, "record_past") for layer in self_attention(self._cache).layers):
            columns = min(columns, committed)
        with self._prompt.writing_cache():
            self._cache.crop(columns - self._columns)
        self._columns, self._settled = columns, min(columns, committed)
        self._inputs = {at: each for at, each in self._inputs.items() if at >= self._settled}

    def _run(self, lines: dict[_Chain, list[int]], end: int, outputs: int) -> dict[_Chain, Tensor]:
        """Read the lines up to a column. Returns the logits of the last `outputs` columns."""
        model, prompt_ids = self._prompt.model, self._prompt.input_ids
        for chain, line in lines.items():
            chain.read = self._padded(line, end)
        ids = torch.cat(
            [prompt_ids, upload_ids([chain.read for chain in lines], prompt_ids.device)], 1
        )
        width, given = end - self._columns, self.inputs_for(end)
        inputs = model.prepare_inputs_for_generation(ids, next_sequence_length=width, **given)
        if "logits_to_keep" in inputs:
            inputs["logits_to_keep"] = outputs
        keeping: contextlib.AbstractContextManager[None] = contextlib.nullcontext()
        if self.features is not None:
            keeping = self.features.keeping_pass(self._columns)
        with self._prompt.writing_cache(), self._products(len(lines) * width), keeping:
            self.outputs = model(**{**inputs, **self.overrides}, return_dict=True)
        if (cache := self.outputs["cache"]) is not self._cache:  # Phi-3 starts a new one
            self._cache = cache
            record_past(cache)
        self._columns = end
        self.passes += 1
        return dict(zip(lines, self.outputs.logits[:, -outputs:], strict=True))

    def _padded(self, line: list[int], length: int) -> list[int]:
        return line[:length] + [self._pad_token] * (length - len(line))
