"""The stand-in device refuses what accelerators refuse, or the tests on it would prove nothing."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests import tiny

pytestmark = pytest.mark.skipif(tiny.DEVICE.type != "standin", reason="runs on the stand-in")


@pytest.mark.parametrize(
    "misuse",
    [
        lambda own: own + torch.ones(3),
        lambda own: torch.ones(3)[own.long()],
        lambda own: own.uniform_(generator=torch.Generator()),
        lambda own: own.numpy(),
    ],
)
def test_it_refuses_the_host(misuse):
    with pytest.raises((RuntimeError, TypeError), match=r"standin|numpy"):
        misuse(torch.ones(3, device=tiny.DEVICE))


def test_it_refuses_a_second_thread():
    from tests import stand_in

    own = torch.ones(3, device=tiny.DEVICE)
    with stand_in.in_use, ThreadPoolExecutor(1) as pool:
        assert "another thread" in str(pool.submit(own.sum).exception())
