import pytest
import torch

from hf_ahsd.cli import doctor
from hf_ahsd.kernels.library import core_name
from tests import tiny
from tests.commands import run


@pytest.fixture
def report(capsys):
    def lines(*arguments):
        assert run("doctor", *arguments) == 0
        pairs = (line.split(":", 1) for line in capsys.readouterr().out.splitlines())
        return {name: value.strip() for name, value in pairs}

    return lines


def test_it_describes_the_machine_and_shows_no_secret(report, monkeypatch):
    monkeypatch.setenv("HF_AHSD_API_KEY", "hunter2")
    monkeypatch.setenv("OMP_WAIT_POLICY", "passive")
    found = report()
    assert (found["torch"], found["kernels"]) == (torch.__version__, core_name())
    assert found["threads"].startswith(f"{torch.get_num_threads()}, ")
    assert float(found["bandwidth"].removesuffix(" GB/s")) > 0
    assert "OMP_WAIT_POLICY=passive" in found["variables"]
    assert "hunter2" not in str(found)


def test_it_says_whether_a_model_runs_on_the_core(report, saved_pair, tmp_path, monkeypatch):
    monkeypatch.setattr(doctor, "memory_bandwidth", lambda: 1)
    found = report(*saved_pair[:2], "--target-precision=int8")
    assert (found["model"], found["on the core"]) == ("LlamaForCausalLM in int8 on cpu", "yes")
    tiny.build("opt").save_pretrained(tmp_path)
    assert "does not know the architecture of OPT" in report("--model", tmp_path)["on the core"]


def test_a_wrong_instruction_set_is_part_of_the_report(report, monkeypatch):
    monkeypatch.setattr(doctor, "memory_bandwidth", lambda: 1)
    monkeypatch.setenv("HF_AHSD_ISA", "mmx")
    assert "'mmx', but this CPU has only" in report()["kernels"]


def test_an_option_for_a_model_needs_one(capsys):
    assert run("doctor", "--dtype=float32") == 2
    assert "--dtype needs --model" in capsys.readouterr().err
