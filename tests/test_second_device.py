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
SELECTIONS = {
    "features": [
        "tests/forward/test_gpu.py",
        "tests/test_stand_in.py",
        "-k",
        "not beside or ragged",
    ],
    "differential": ["tests/test_differential.py"],
    "heads": ["tests/heads", "-k", "equals_plain or (pays and stock and not int8)"],
}


@pytest.mark.parametrize("part", SELECTIONS)
def test_on_the_stand_in(part):
    environment = os.environ | {"AHSD_TEST_DEVICE": "standin", "AHSD_DIFFERENTIAL_CASES": "30"}
    command = [sys.executable, "-m", "pytest", "--quiet", "--tb=short", *SELECTIONS[part]]
    subprocess.run(command, cwd=Path(__file__).parents[1], env=environment, check=True, timeout=600)
