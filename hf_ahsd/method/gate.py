"""The confidence gate."""

from torch import Tensor

#: The threshold that nothing clears, not even a confidence that rounds to 1.
CLOSED = 1.0


def confidence_of(scores: Tensor) -> Tensor:
    """The top probability in each row of logits."""
    return scores.float().softmax(-1).amax(-1)


def clears(confidence: float, threshold: float) -> bool:
    return threshold < CLOSED and confidence >= threshold
