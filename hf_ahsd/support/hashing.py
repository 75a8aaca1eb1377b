"""Fast hashes of much data. They find damage and change, and are no defence against forgery."""

from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor


def content_hash(parts: Iterable[bytes | np.ndarray]) -> str:
    import xxhash  # an exported folder runs without it

    digest = xxhash.xxh3_128()
    for part in parts:
        digest.update(part if isinstance(part, bytes) else part.data)
    return digest.hexdigest()


def bytes_of_tensor(tensor: Tensor) -> np.ndarray:
    """A view, if the tensor lies in one piece in the host's memory, and otherwise a copy."""
    return tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy()
