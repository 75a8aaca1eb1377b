"""Chooses the int8 product for a lean draft, whose passes are short and whose rounding is free."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from hf_ahsd.models.costs import PassCost
from hf_ahsd.models.int8 import Int8Matrix, Int8Plan, choose_int8_plan
from hf_ahsd.models.int8_kernels import fbgemm_linear, fbgemm_works
from hf_ahsd.models.kernel_timing import Linear, Size, kernel_cost

#: A draft's passes in a usual call, by width: lone tokens, branches, and a prompt.
USUAL_DRAFTING = {1: 50, 4: 50, 128: 2}


class DraftKernel(NamedTuple):
    #: Takes an fp32 weight and bias. The inputs will have been rotated already.
    build: Callable[[Tensor, Tensor | None], Linear]
    #: Whether all the tokens of a pass share one scale.
    shares_scale: bool
    cost: PassCost


def choose_draft_kernel(size: Size) -> DraftKernel | None:
    """The fastest one that works here, if any does."""
    kernels = []
    if plan := choose_int8_plan(size):
        kernels.append(DraftKernel(lambda w, b: _per_token(w, b, plan), False, plan.cost(size)))
    if fbgemm_works():
        cost = kernel_cost("int8-fbgemm", size, torch.float32, fbgemm_linear)
        kernels.append(DraftKernel(fbgemm_linear, True, cost))
    return min(kernels, key=lambda kernel: kernel.cost.total(USUAL_DRAFTING), default=None)


def _per_token(weight: Tensor, bias: Tensor | None, plan: Int8Plan) -> Linear:
    matrix = Int8Matrix.of(weight, plan, rotated=False)
    return matrix if bias is None else lambda inputs: matrix(inputs).add_(bias)
