"""Runs the tests for accelerators on the stand-in device, which needs a process of its own."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from torch.utils import backend_registration

pytestmark = pytest.mark.skipif(
    not hasattr(backend_registration, "_setup_privateuseone_for_python_backend"),
    reason="this torch cannot register a device from Python",
)
#: The stand-in is slow, so each kind of case runs once or a few times.
_FEATURES = "not (exact_mode or half) or ragged-llama or ragged-dtype1"
_HEADS = "equals_plain and ([0] or [1] or [7])"
SELECTIONS = {
    "features": ["tests/executor/forward/test_gpu.py", "tests/test_stand_in.py", "-k", _FEATURES],
    "differential": [
        "tests/test_differential.py",
        "tests/drafts/heads",
        "-k",
        f"differential or {_HEADS}",
    ],
}


@pytest.mark.slow
@pytest.mark.parametrize("part", SELECTIONS)
def test_on_the_stand_in(part):
    cases = os.environ.get("AHSD_DIFFERENTIAL_CASES", "12")
    environment = os.environ | {"AHSD_TEST_DEVICE": "standin", "AHSD_DIFFERENTIAL_CASES": cases}
    command = [sys.executable, "-m", "pytest", "--quiet", "--tb=short", *SELECTIONS[part]]
    subprocess.run(command, cwd=Path(__file__).parents[1], env=environment, check=True)
