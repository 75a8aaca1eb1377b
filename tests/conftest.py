import gc
import os
import random
import tempfile

import pytest
import torch

if os.environ.get("AHSD_TEST_DEVICE") == "standin":
    from tests import stand_in  # noqa: F401

import hf_ahsd
from hf_ahsd.executor.forward import selection
from hf_ahsd.kernels.library import NO_CORE, runnable_builds
from hf_ahsd.kernels.timings import machine, timing
from hf_ahsd.support import cpus
from tests import tiny

# Tests neither read nor clear the timings that the user has cached.
_timings = tempfile.TemporaryDirectory()
os.environ["HF_AHSD_CACHE"] = _timings.name
# No test depends on a timing, so quick ones on few weights do.
timing._WEIGHTS = timing._EVICTION_BYTES = 2**10
# Nor may their noise take a model off the core. The tests that set the timings put it back.
TORCHS_HANDICAP, selection._TORCHS_HANDICAP = selection._TORCHS_HANDICAP, 100

# The GPU check runs in a checkout that was never built. Elsewhere a missing core is a failure.
_BUILDS = [] if "AHSD_TEST_DEVICE" in os.environ else runnable_builds()

if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)
    os.environ["OMP_NUM_THREADS"] = "1"  # for the processes that tests start


@pytest.fixture(autouse=True, scope="module")
def _freeze_what_is_loaded():
    """The libraries, which keep loading parts of themselves, would slow every collection down."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def pytest_addoption(parser):
    parser.addoption("--shuffle", type=int, metavar="SEED", help="run the tests in a random order")
    parser.addoption("--timings", help="a folder of stored timings to use, or `disturbed`")


def _disturbed(name, *arguments, **options):
    rng = random.Random(name)
    return [
        each * 4 ** rng.uniform(-1, 1) for each in machine.measured(name, *arguments, **options)
    ]


def pytest_configure(config):
    if (timings := config.getoption("timings")) == "disturbed":
        timing.measured = _disturbed
    elif timings:
        os.environ["HF_AHSD_CACHE"] = timings


def pytest_collection_modifyitems(config, items):
    if (seed := config.getoption("shuffle")) is not None:
        random.Random(seed).shuffle(items)
    for item in items:
        if item.get_closest_marker("gpu") and "AHSD_TEST_DEVICE" not in os.environ:
            item.add_marker(pytest.mark.skip(reason="runs in `make gpu-check`"))


@pytest.fixture(params=[*_BUILDS, NO_CORE])
def instruction_set(request, monkeypatch):
    monkeypatch.setenv("HF_AHSD_ISA", request.param)


@pytest.fixture
def without_core(monkeypatch):
    """The paths that an accelerator takes, and a CPU that had no compiler."""
    monkeypatch.setenv("HF_AHSD_ISA", NO_CORE)


@pytest.fixture
def threads(monkeypatch):
    """Sets the number of threads, as if the machine had cores for all of them."""
    monkeypatch.setattr(cpus, "fitting_threads", torch.get_num_threads)
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.fixture
def model():
    return tiny.build()


@pytest.fixture
def draft(model):
    return tiny.noised(model)


@pytest.fixture(params=[[6], [7, 2, 5]], ids=["one", "ragged"])
def inputs(request):
    return tiny.batch(request.param)


@pytest.fixture(params=["folder", "enable"])
def route(request):
    """`model.generate` through each of the two public routes."""

    def generate(model, **arguments):
        if request.param == "folder":
            return model.generate(
                custom_generate=hf_ahsd.STRATEGY, trust_remote_code=True, **arguments
            )
        with hf_ahsd.enable(model):
            return model.generate(**arguments)

    return generate


@pytest.fixture(scope="session")
def saved_pair(tmp_path_factory):
    """The options that name a tiny target and its draft on disk."""
    folder, target = tmp_path_factory.mktemp("pair"), tiny.sharpened(tiny.build(vocab_size=257), 3)
    for name, each in (("model", target), ("draft", tiny.noised(target, 0.12))):
        each.save_pretrained(folder / name)
        tiny.byte_tokenizer().save_pretrained(folder / name)
    return ["--model", str(folder / "model"), "--draft", str(folder / "draft")]
