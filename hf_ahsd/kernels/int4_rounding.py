"""Rounds a matrix to int4 with error feedback, which is known as GPTQ or LDLQ.

The inputs of a layer are correlated. So the error of one weight can largely be made up for by
the weights that are still to be rounded, and sample inputs show how.
"""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import functional

from hf_ahsd.kernels.int4_format import LEVELS, store
from hf_ahsd.kernels.int8_format import BLOCK, PANEL, group_size, hadamard
from hf_ahsd.support.arithmetic import ceil_div, round_up

_LEVELS_PER_DEVIATION = 17.5  # where the levels suit a normal distribution
_BALANCE = 0.15  # at 0.25 an input and its weights would get the same mean square
_LONGEST_TOKEN = 4  # times the median; an attention sink would outweigh all other tokens
# Correlations are trusted less where there are few tokens for each input. With less damping than
# this, the weights fit the samples' topics, and do worse on other text.
_LEAST_DAMPING, _DAMPING = 0.1, 3
_LARGEST_DAMPED = 3  # times the median mean square; what outlier channels do is well known
_PRIOR_TOKENS = 4  # made-up ones, so that a channel that the samples never used keeps its precision
_SMALLEST_SQUARE = 1e-4  # of the mean, for an input whose weights are all zero
_WIDEST_SPAN = 4096  # inputs that share their errors; the cost grows with the cube of this
_TOKENS_AT_ONCE, _BAND = 1024, 512


@torch.autocast("cpu", enabled=False)
def quantize_int4(weight: Tensor, stored: Tensor, tokens: Tensor | None) -> None:
    """Rounds a matrix to int4. Without sample `tokens`, each weight goes to its nearest level."""
    rotation = hadamard(size := group_size(weight.shape[1]))
    weight = _padded(weight.float(), PANEL)
    inputs = weight.shape[1]
    samples = _Samples.of(tokens)
    gains = _balancing_gains(weight, samples.mean_squares) if samples else _signs(inputs)
    width = round_up(ceil_div(inputs, ceil_div(inputs, _WIDEST_SPAN)), size)
    rounded = []
    for span in (slice(first, first + width) for first in range(0, inputs, width)):
        feedback = _feedback(samples, span, gains[span], rotation) if samples else None
        rotated = _rotated(weight[:, span] / gains[span], rotation).T.contiguous()
        rounded.append(_Rounding(rotated, size, feedback).run())
    nibbles, scales = map(torch.cat, zip(*rounded, strict=True))
    store(gains, nibbles, scales, stored)


class _Samples:
    """The tokens that reached a matrix. They are read in pieces, since there are many."""

    def __init__(self, tokens: Tensor, lengths: Tensor) -> None:
        used = lengths[lengths > 0]
        self.count, self._tokens = len(used), _padded(tokens)
        self._factors = 1 / lengths.clamp(min=_LONGEST_TOKEN * used.median().item())
        squares = torch.stack([piece.square_().sum(0) for piece in self.pieces(slice(None))])
        mean_squares = squares.sum(0) / self.count
        self.mean_squares = mean_squares + mean_squares.mean() * _PRIOR_TOKENS / self.count

    @classmethod
    def of(cls, tokens: Tensor | None) -> "_Samples | None":
        if tokens is None:
            return None
        lengths = torch.linalg.vector_norm(tokens, dim=1, keepdim=True, dtype=torch.float32)
        if not lengths.isfinite().all():
            raise ValueError("The model's activations are not finite on the calibration text.")
        return cls(tokens, lengths) if lengths.any() else None

    def pieces(self, span: slice) -> Iterator[Tensor]:
        for first in range(0, len(self._tokens), _TOKENS_AT_ONCE):
            rows = slice(first, first + _TOKENS_AT_ONCE)
            yield self._tokens[rows, span] * self._factors[rows]


def _padded(matrix: Tensor, rows: int = 1) -> Tensor:
    """The matrix in whole blocks of inputs and a multiple of these rows, mostly with no copy."""
    padding = 0, -matrix.shape[1] % BLOCK, 0, -len(matrix) % rows
    return functional.pad(matrix, padding) if any(padding) else matrix


def _balancing_gains(weight: Tensor, token_squares: Tensor) -> Tensor:
    """They shrink large inputs and enlarge their weights, which then round more finely."""
    squares = weight.square().sum(0)
    weight_squares = squares.clamp(min=max(_SMALLEST_SQUARE * squares.mean().item(), 1e-30))
    ratios = (weight_squares / weight_squares.mean()) / (token_squares / token_squares.mean())
    return (_signs(len(ratios)) * ratios**_BALANCE).bfloat16().float()


def _signs(count: int) -> Tensor:
    """Random ones, so that the rotation spreads a constant row as well as any other."""
    generator = torch.Generator().manual_seed(0)
    return torch.randint(2, (count,), generator=generator, device="cpu").float() * 2 - 1


def _rotated(rows: Tensor, rotation: Tensor) -> Tensor:
    return (rows.view(-1, len(rotation)) @ rotation).view_as(rows)


def _feedback(samples: _Samples, span: slice, gains: Tensor, rotation: Tensor) -> Tensor:
    """Entry [i, j] is the share of input j's error that an earlier input i takes over."""
    inputs, size = len(gains), len(rotation)
    hessian = gains.new_zeros(inputs, inputs)
    for piece in samples.pieces(span):
        tokens = _rotated(piece.mul_(gains), rotation)
        for first in range(0, inputs, _BAND):  # the upper half is enough
            band = slice(first, first + _BAND)
            hessian[band, first:].addmm_(tokens[:, band].T, tokens[:, first:])
    share = _LEAST_DAMPING + _DAMPING * len(samples.mean_squares) / samples.count
    usual = samples.mean_squares.clamp(max=_LARGEST_DAMPED * samples.mean_squares.median().item())
    damping = share * samples.count * usual[span] * gains.square()
    for first in range(0, inputs, size):
        group = slice(first, first + size)
        hessian[group, group].addmm_(rotation * damping[group], rotation)
    torch.linalg.cholesky(hessian.T, out=hessian.T)  # in place, since it is large
    return hessian.div_(hessian.diagonal().clone()[:, None])


class _Rounding:
    """Rounds [inputs, outputs] from the last input to the first. It uses `weights` up."""

    def __init__(self, weights: Tensor, size: int, feedback: Tensor | None) -> None:
        self._size, self._feedback = size, feedback
        #: An input's weights until it has been rounded, and from then on their errors.
        self._errors = weights
        #: The weights, plus the errors that they have taken over.
        self._targets = weights.clone()
        self._nibbles = torch.empty_like(weights, dtype=torch.uint8)
        # The nearest level is the same throughout each half of a unit, so a table can hold it.
        levels = weights.new_tensor(LEVELS)
        middles = (torch.arange(4 * LEVELS[-1], device="cpu") + 0.5) / 2 + LEVELS[0]
        self._nearest = (middles[:, None] - levels).abs().argmin(1)
        self._nearest_level = levels[self._nearest]
        self._nearest = self._nearest.byte()

    def run(self) -> tuple[Tensor, Tensor]:
        """The nibbles, and the scales as [groups, outputs]."""
        inputs, scales = len(self._errors), []
        for first in reversed(range(0, inputs, self._size)):
            end = first + self._size
            self._take_over(first, end, inputs)
            deviations = self._targets[first:end].square().mean(0).sqrt()
            scales.append((deviations / _LEVELS_PER_DEVIATION).bfloat16().float())
            self._round_group(first, end, scales[-1])
        return self._nibbles, torch.stack(scales[::-1])

    def _round_group(self, first: int, end: int, scales: Tensor) -> None:
        to_halves = 2 / scales.clamp(min=1e-30)
        if self._feedback is None:
            self._round(first, end, scales, to_halves)
            return
        # Errors are handed on in blocks, so that most of the work is products of matrices.
        for block in reversed(range(first, end, BLOCK)):
            self._take_over(block, block + BLOCK, end)
            for at in reversed(range(block, block + BLOCK)):
                self._take_over(at, at + 1, block + BLOCK)
                self._round(at, at + 1, scales, to_halves)

    def _take_over(self, first: int, end: int, until: int) -> None:
        """The inputs from `first` to `end` take over the errors from there to `until`."""
        if self._feedback is not None and end < until:
            shares = self._feedback[first:end, end:until]
            self._targets[first:end].addmm_(shares, self._errors[end:until])

    def _round(self, first: int, end: int, scales: Tensor, to_halves: Tensor) -> None:
        halves = self._targets[first:end].mul_(to_halves).sub_(2 * LEVELS[0])
        places = halves.clamp_(0, len(self._nearest) - 1).int().view(-1)
        torch.index_select(self._nearest, 0, places, out=self._nibbles[first:end].view(-1))
        levels = self._nearest_level.index_select(0, places).view_as(halves)
        self._errors[first:end].addcmul_(levels, scales, value=-1)
