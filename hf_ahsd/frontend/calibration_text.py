"""The text to which int4 weights are fitted. The model writes it, or goes on from the user's."""

import random
from collections import defaultdict

import torch
from torch import Tensor
from tqdm.auto import tqdm
from transformers import GenerationConfig, PreTrainedModel

from hf_ahsd.executor.model.info import model_info
from hf_ahsd.frontend.bulk.job import BatchJob, Sample
from hf_ahsd.quantize.configs import Int4Config
from hf_ahsd.quantize.quantizing import bare_copy
from hf_ahsd.support.arithmetic import round_up
from hf_ahsd.support.tokens import as_token_set

_ROW_LENGTH = 256
_ROWS_AT_ONCE = 8  # more are no faster, and their keys and values take memory
_LENGTHS = 4  # rows that lack about as many tokens are written together


def write_text(model: PreTrainedModel, config: Int4Config, rows: int) -> Tensor:
    """[rows, length] token ids, sampled from the model's whole distribution."""
    length = min(_ROW_LENGTH, model_info(model).context // 2)
    texts = _beginnings(model, config, rows, length)
    by_lack = defaultdict(list)
    for number, text in enumerate(texts):
        if lack := round_up(length - len(text), max(length // _LENGTHS, 1)):
            by_lack[lack].append(Sample(number, text, config.seed + number))
    writer = bare_copy(model)
    writer.generation_config = GenerationConfig()  # with no end token, and no penalties
    sampling = {
        "do_sample": True,
        "top_k": 0,
        "eos_token_id": None,
        "ahsd_config": {"lookup": False},
    }
    with tqdm(desc="Writing sample text", total=sum(map(len, by_lack.values())), unit="row") as bar:
        for lack, samples in by_lack.items():
            arguments = sampling | {"max_new_tokens": lack}
            job = BatchJob(writer, _ROWS_AT_ONCE, arguments, keeps_prefixes=False)
            for sample, result in job.run(samples):
                if result.error is not None:
                    raise ValueError(f"The model cannot write sample text: {result.error}")
                texts[sample.number] = (sample.prompt + result.tokens)[:length]
                bar.update()
    return torch.tensor(texts, device="cpu")


def _beginnings(
    model: PreTrainedModel, config: Int4Config, rows: int, length: int
) -> list[list[int]]:
    """Pieces from all over the user's texts. Rows that are left start from nothing."""
    pieces = [
        text[start : start + length]
        for text in config.calibration
        for start in range(0, len(text), length)
    ]
    texts = (
        pieces[:rows] if len(pieces) <= rows else random.Random(config.seed).sample(pieces, rows)
    )
    texts += [[_first_token(model)] for _ in range(rows - len(texts))]
    return texts


def _first_token(model: PreTrainedModel) -> int:
    """A model with no token for the start has seen texts start after the end of others."""
    configs = model.generation_config, model.config.get_text_config(decoder=True)
    known = (getattr(each, f"{kind}_token_id", None) for kind in ("bos", "eos") for each in configs)
    vocabulary = model_info(model).vocabulary
    return next(
        (token for each in known for token in sorted(as_token_set(each)) if token < vocabulary), 0
    )
