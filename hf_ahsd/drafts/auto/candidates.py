"""Lists what could draft for a target, with the gain to expect of each. Nothing is loaded."""

import contextlib
import re
from collections.abc import Iterator
from pathlib import PurePath
from typing import NamedTuple

from transformers import PreTrainedModel

from hf_ahsd.config import MTP_DRAFT, SELF_DRAFT
from hf_ahsd.drafts.auto.known import ASSISTANT, GENERAL, KNOWN, Family, Kind, Known
from hf_ahsd.drafts.forward import check_self_draft
from hf_ahsd.drafts.heads.mtp import comes_with_head
from hf_ahsd.drafts.heads.output import COMMON_SHARE
from hf_ahsd.engine.schedule.pacing import Pace
from hf_ahsd.executor.costs import PassMethod, typical_cost
from hf_ahsd.executor.forward.selection import suits_core
from hf_ahsd.executor.model.info import model_info
from hf_ahsd.kernels.library import load_core
from hf_ahsd.kernels.timings.curves import BlockCosts, Costs, PassCost
from hf_ahsd.support.devices import execution_device
from hf_ahsd.support.model_kinds import has_cross_attention
from hf_ahsd.support.workload import Matrices, Workload

OWN_HEAD = Kind("the head in the model's checkpoint", 0.8)
STRANGER = Kind("a small model of another family", 0.6)
OWN_COPY = Kind("an int8 copy of the model", 0.96)
WINNER = Kind("the winner of the profile's race", 0.0)

#: What the name of a quantized copy adds to the model's.
_QUANTIZED_AS = (
    r"([-_.:](gguf|awq|gptq|int[48]|(mx|nv)?fp[48]|dynamic|quantized|w\da\d+|bnb|[48]bit|ud|b?f16"
    r"|i?q\d\w*|\d{5}-of-\d{5}))*"
)
_STEP_OF_A_BLOCK = 0.05  # what each further token takes, as a share of a block head's pass


class Candidate(NamedTuple):
    #: As `--draft` takes it.
    name: str
    kind: Kind
    #: What is expected of it, against decoding one token a pass.
    speedup: float = 0.0
    #: The bytes that it would add.
    memory: int = 0
    #: Its row in the table, if it has to be fetched.
    known: Known | None = None


def list_candidates(model: PreTrainedModel, draft_precision: str = "auto") -> list[Candidate]:
    """The most promising comes first. It goes by sizes alone, since timings can be disturbed."""
    device, workload = execution_device(model), Workload.of(model)
    config, layers = model_info(model).config, model_info(model).layers
    own_method = PassMethod("core" if suits_core(model) else "stock")
    target = typical_cost(workload.matrices, layers, own_method, device)
    on_cpu = device.type == "cpu"
    bytes_per_weight = 3 if on_cpu else 4  # 16 bits, and its int8 or lean copy

    def speedup(kind: Kind, draft: PassCost) -> float:
        return Pace.best(Costs(target, draft), 1, kind.acceptance).rate * target(1)

    def dense_cost(weights: int, depth: int) -> PassCost:
        method = PassMethod("core" if on_cpu and load_core() else "lean", int8_copy=on_cpu)
        return typical_cost([Matrices(weights, 2 * weights)], depth, method, device)

    found = []
    for kind, known in _published(model):
        weights = known.million_weights * 10**6
        if known.block_size:
            output = config.vocab_size * config.hidden_size
            weights += output  # of which a CPU reads only the likely rows
            in_a_pass = weights - int((1 - COMMON_SHARE) * output) * on_cpu
            costs = _block_costs(target, dense_cost(in_a_pass, known.layers), known.block_size)
        elif kind is ASSISTANT:  # which needs what only the model's own forward returns
            own_forward = typical_cost(workload.matrices, layers, PassMethod(), device)
            draft = typical_cost(
                [Matrices(weights, 2 * weights)], known.layers, PassMethod(), device
            )
            costs = Costs(own_forward, draft)
        else:
            costs = Costs(target, dense_cost(weights, known.layers))
        gain = Pace.best(costs, 1, kind.acceptance).rate * target(1)
        found.append(Candidate(known.name, kind, gain, bytes_per_weight * weights, known))
    if comes_with_head(model) and suits_core(model):
        # It is one more of the model's layers, and borrows the model's output layer.
        output = dense_cost(config.vocab_size * config.hidden_size, 1)
        times = tuple(output(tokens) + target(tokens) / layers for tokens in output.tokens)
        gain = speedup(OWN_HEAD, PassCost(output.tokens, times))
        found.append(
            Candidate(MTP_DRAFT, OWN_HEAD, gain, bytes_per_weight * workload.weights // layers)
        )
    with contextlib.suppress(ValueError):  # the model is quantized already, or not on a CPU
        check_self_draft(model, draft_precision)
        copy = typical_cost(workload.matrices, layers, own_method._replace(int8_copy=True), device)
        found.append(Candidate(SELF_DRAFT, OWN_COPY, speedup(OWN_COPY, copy), workload.weights))
    return sorted(found, key=lambda each: -each.speedup)


def _block_costs(target: PassCost, by_tokens: PassCost, block_size: int) -> Costs:
    by_rows = PassCost((1, 2), (by_tokens(block_size), by_tokens(2 * block_size)))
    step = PassCost((1, 2), (_STEP_OF_A_BLOCK * by_tokens(1),) * 2)
    return BlockCosts(target, by_rows, block_size, step, step)


def _published(model: PreTrainedModel) -> Iterator[tuple[Kind, Known]]:
    for known in KNOWN:
        if isinstance(known.serves, str):
            if _is_named(model, known.serves):
                yield known.kind, known
        elif _belongs_to(model, known.serves):
            yield known.kind, known
        elif known is GENERAL and not has_cross_attention(model):
            yield STRANGER, known


def _is_named(model: PreTrainedModel, name: str) -> bool:
    """A fine-tuned model has another name, and other hidden states than the head has learnt."""
    own = PurePath(model.name_or_path).name
    return re.fullmatch(re.escape(name) + _QUANTIZED_AS, own, re.IGNORECASE) is not None


def _belongs_to(model: PreTrainedModel, family: Family) -> bool:
    is_kin = model.config.get_text_config(decoder=True).model_type.startswith(family.model_type)
    return is_kin and model_info(model).vocabulary in family.vocabulary_sizes
