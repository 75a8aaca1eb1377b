"""Small repairs and checks on a call's arguments, and its prompts as lists of tokens."""

import torch
from torch import Tensor
from transformers import PreTrainedModel, StoppingCriteriaList, StopStringCriteria

from hf_ahsd.executor.model.info import model_info
from hf_ahsd.executor.prompt import Prompt
from hf_ahsd.frontend.planning.settings import generation_setting
from hf_ahsd.support.aliases import Arguments, Keywords

_EMBEDDINGS_AT_ONCE = 256  # each is compared with the whole vocabulary


def with_cache_renamed(arguments: Arguments) -> Keywords:
    """`generate` takes its cache under two names. From here on it is `cache`."""
    renamed = dict(arguments)
    if (cache := renamed.pop("past_key_values", None)) is not None:
        if renamed.get("cache") is not None:
            raise ValueError("Pass either `cache` or `past_key_values`, not both.")
        renamed["cache"] = cache
    return renamed


def with_stop_strings_built(model: PreTrainedModel, arguments: Arguments) -> Keywords:
    """`generate` withholds the tokenizer when it is given a callable, and then cannot do this."""
    strings = generation_setting(model, arguments, "stop_strings")
    if strings is None or arguments.get("tokenizer") is None:
        return dict(arguments)
    criteria = StoppingCriteriaList(arguments.get("stopping_criteria") or [])
    if not any(type(criterion) is StopStringCriteria for criterion in criteria):
        criteria.append(StopStringCriteria(arguments["tokenizer"], strings))
    return {**arguments, "stopping_criteria": criteria, "stop_strings": None}


def token_rows(prompt: Prompt) -> list[list[int]]:
    """Each row's tokens without padding."""
    ids, mask = prompt.input_ids, prompt.mask
    if prompt.embeddings is not None and ids.shape != mask.shape:
        ids = _nearest_tokens(prompt.embeddings, prompt.model.get_input_embeddings().weight)
    return [row[keep].tolist() for row, keep in zip(ids.cpu(), mask, strict=True)]


def source_rows(prompt: Prompt) -> list[list[int]]:
    """The tokens that the encoder has read for each row, if it reads tokens."""
    source, rows = prompt.source, len(prompt.input_ids)
    if not prompt.model.config.is_encoder_decoder or source.is_floating_point():
        return [[]] * rows
    vocabulary, copies = model_info(prompt.model).vocabulary, rows // len(source)
    texts = [[token for token in row if 0 <= token < vocabulary] for row in source.tolist()]
    return [text for text in texts for _ in range(copies)]


def _nearest_tokens(embeddings: Tensor, table: Tensor) -> Tensor:
    """Only the draft and lookup read these. By angle, since some models scale their embeddings."""
    if table.is_meta:  # offloaded
        return torch.zeros(embeddings.shape[:2], dtype=torch.long, device="cpu")
    lengths = torch.linalg.vector_norm(table, dim=1).clamp(min=1e-6)
    pieces = embeddings.flatten(0, 1).to(table).split(_EMBEDDINGS_AT_ONCE)
    nearest = [(piece @ table.T / lengths).argmax(1) for piece in pieces]
    return torch.cat(nearest).view(embeddings.shape[:2])


def check_not_empty(arguments: Arguments) -> None:
    for name in ("inputs", "input_ids"):
        ids = arguments.get(name)
        if isinstance(ids, Tensor) and ids.numel() == 0 and arguments.get("inputs_embeds") is None:
            raise ValueError(f"The prompt is empty: `{name}` needs at least one token.")


def check_prompt(model: PreTrainedModel, length: int, name: str = "The prompt") -> None:
    if length == 0:
        raise ValueError(f"{name} is empty: `input_ids` needs at least one unmasked token.")
    if length > (context := model_info(model).context):
        raise ValueError(
            f"{name} has {length} tokens in `input_ids`, past the model's context of {context}. "
            "Shorten it."
        )
