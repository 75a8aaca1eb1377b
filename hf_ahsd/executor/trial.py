"""Tries a way of running a model, once, against plain decoding's own passes."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.modeling_outputs import BaseModelOutput

from hf_ahsd.executor.model.info import model_info
from hf_ahsd.executor.model.replica import replica_of
from hf_ahsd.executor.model.stock_code import adapter_name_hooks, code_of
from hf_ahsd.executor.prompt import Prompt, padded_inputs, prepare_prompt
from hf_ahsd.executor.runners.base import ForwardRequest, ModelRunner, NewRow, RunnerKind
from hf_ahsd.executor.runners.chain import ChainRunner
from hf_ahsd.executor.runners.prefill import PrefillRunner
from hf_ahsd.executor.runners.slots import Forward, SlotRunner
from hf_ahsd.executor.tree import DraftTree
from hf_ahsd.quantize.layers import quantized_layers
from hf_ahsd.support.aliases import Keywords
from hf_ahsd.support.compat import attention_back_end, forward_hooks, next_inputs
from hf_ahsd.support.memo import Memo
from hf_ahsd.support.model_copies import shallow_copy
from hf_ahsd.support.model_kinds import has_cross_attention

_INT8_TOLERANCE = 0.1  # the last bit of an activation can tip its rounding

_FAILURES = Memo[dict[object, str | None]]()
_replica_results: dict[object, tuple[bool, object]] = {}

Build = Callable[[Any], Forward]


def probe_failure(model: PreTrainedModel, kind: RunnerKind, build: Build) -> str | None:
    """How the model fails under this runner, or None if it gives plain decoding's logits."""
    known = _FAILURES.get(model, dict)
    # Dropout fails any trial.
    case = kind, attention_back_end(model.config), model.training, *map(id, code_of(model))
    if case not in known:
        known[case] = _failure(lambda: _compare(_for_any_batch(model), kind, build))
    return known[case]


def passes_on_replica(model: PreTrainedModel, kind: RunnerKind, build: Build) -> bool:
    """Whether the architecture's code, as it is now, gives plain decoding's logits in this way."""
    case = type(model), kind, build, repr(vars(model.config)), *map(id, code := code_of(model))
    if case not in _replica_results:
        with torch.autocast("cpu", enabled=False), torch.device("cpu"):
            failure = _failure(lambda: _compare(replica_of(model), kind, build))
        _replica_results[case] = failure is None, code  # held, so that no other takes those ids
    return _replica_results[case][0]


def trial_tokens(model: PreTrainedModel, count: int) -> list[int]:
    size = model_info(model).vocabulary
    return [(size // 3 + 3 * step) % size for step in range(count)]


def _for_any_batch(model: PreTrainedModel) -> PreTrainedModel:
    """The model without the call's `adapter_names`, which fit no batch but its own."""
    if not any(map(adapter_name_hooks, model.modules())):
        return model
    copied = shallow_copy(model, adapter_name_hooks)
    for module in copied.modules():
        for key in adapter_name_hooks(module):
            del forward_hooks(module)[1][key]
    return copied


def _failure(trial: Callable[[], str | None]) -> str | None:
    try:
        return trial()
    except (torch.OutOfMemoryError, MemoryError):
        raise
    except Exception as error:  # whatever an unknown model raises, it means "cannot drive"
        return f"{type(error).__name__}: {error}"


@torch.no_grad()
def _compare(model: PreTrainedModel, kind: RunnerKind, build: Build) -> str | None:
    tokens = trial_tokens(model, 14)
    prompts, answer, decoy = [tokens[:7], tokens[7:9]], tokens[9:13], tokens[13]

    runner: ModelRunner = SlotRunner(build(model), slots=2)
    if kind != "slots":
        inner: Any = ChainRunner() if kind == "chain" else runner
        runner = PrefillRunner(inner, lambda rows: _prepare(model, rows))
    runner.admit([NewRow(row, prompt) for row, prompt in enumerate(prompts)])

    def read(texts: list[list[int]], guesses: list[list[int]]) -> list[Tensor]:
        requests = []
        for row, (text, chain) in enumerate(zip(texts, guesses, strict=True)):
            tree = DraftTree()
            sibling = [] if kind == "chain" else tree.add_chain(tokens[:1])
            requests.append(ForwardRequest(row, text, tree, sibling + tree.add_chain(chain)))
        return runner.forward(requests)

    # The rows keep different numbers of guesses, and then read on.
    read([prompt + answer[:1] for prompt in prompts], [[decoy, decoy], [answer[1], decoy]])
    texts = [prompts[0] + answer[:2], prompts[1] + answer[:3]]
    runner.commit_accepted(enumerate(texts))
    found = read(texts, [answer[2:], answer[3:]])

    expected = torch.stack(list(_plain_logits(_prepare(model, prompts), answer)), 1).float()
    tolerance = max(1e-4, 12 * torch.finfo(model.dtype).eps)
    tolerance = _INT8_TOLERANCE if quantized_layers(model) else tolerance
    for row, (logits, plain) in enumerate(zip(found, expected, strict=True)):
        # Not the last alone: in a model that is not causal, the others would see it.
        pairs = (logits[-1], plain[-1]), (logits[0], plain[row + 1])
        if not all((ours - theirs).norm() <= tolerance * theirs.norm() for ours, theirs in pairs):
            return "its logits change when it reads several tokens at once, or rolls them back"
    return None


def _prepare(model: PreTrainedModel, prompts: list[list[int]]) -> Prompt:
    inputs: Keywords = padded_inputs(model, prompts)
    if has_cross_attention(model):
        encoder = model.get_encoder() if model.config.is_encoder_decoder else model
        width = getattr(encoder, "config", model.config).hidden_size
        states = torch.arange(len(prompts) * 3 * width, device=model.device).sin()
        hidden = states.view(len(prompts), 3, width).to(model.dtype)
        inputs["encoder_outputs"] = BaseModelOutput(last_hidden_state=hidden)
    return prepare_prompt(model, **inputs)


def _plain_logits(prompt: Prompt, tokens: list[int]) -> Iterator[Tensor]:
    """The logits after each token, from the calls that plain decoding makes."""
    model, ids, outputs = prompt.model, prompt.input_ids, prompt.read()
    inputs = prompt.inputs
    for token in tokens:
        inputs = next_inputs(model, outputs, inputs)
        ids = nn.functional.pad(ids, (0, 1), value=token)
        step = model.prepare_inputs_for_generation(ids, next_sequence_length=1, **inputs)
        outputs = model(**step, return_dict=True)
        yield outputs.logits[:, -1]
