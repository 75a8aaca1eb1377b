import shutil
from pathlib import Path

import pytest
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import hf_ahsd


@pytest.fixture(scope="session")
def samples(tmp_path_factory):
    """What make_samples.py and make_block_samples.py wrote."""
    folder = tmp_path_factory.mktemp("eagle")
    shutil.unpack_archive(Path(__file__).with_name("samples.zip"), folder)
    shutil.unpack_archive(Path(__file__).with_name("block_samples.zip"), folder)
    return folder


@pytest.fixture
def expected(samples):
    return load_file(samples / "expected.safetensors")


@pytest.fixture
def model(samples):
    return AutoModelForCausalLM.from_pretrained(samples / "target")


@pytest.fixture
def head(samples):
    return hf_ahsd.Eagle3Draft.from_pretrained(samples / "trained")
