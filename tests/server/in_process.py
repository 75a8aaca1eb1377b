"""A server in this process."""

import contextlib

from starlette.testclient import TestClient

import hf_ahsd
from hf_ahsd.io.loading.pair import Pair
from hf_ahsd.io.loading.setup import Setup
from hf_ahsd.server.access import Access
from hf_ahsd.server.app import Api
from hf_ahsd.server.jobs import Planner
from hf_ahsd.server.service import Service
from hf_ahsd.server.warm_up import warm_up


def load_pair(saved_pair):
    return Pair.load(Setup(model=saved_pair[1], draft=saved_pair[3], device="cpu"))


@contextlib.contextmanager
def serving(pair, warms_up=False, models=None, **more):
    """An HTTP client of it."""
    settings = {"continuous_batching": 2, "prefix_cache": "10MB", **pair.draft_arguments}
    with hf_ahsd.enable(pair.model, **settings | more) as handle:
        if warms_up:
            warm_up(pair, handle)
        api = Api(
            models or {"m": None}, Planner(pair), Service(pair, handle, 32), Access([], (), True)
        )
        with TestClient(api.application()) as client:
            yield client
