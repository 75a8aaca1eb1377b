"""Every build of the core against the reference build: under sanitizers, and on an emulated Arm.

Those for macOS and Windows are only compiled.
"""

import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from hf_ahsd.kernels import library
from hf_ahsd.kernels.targets import COMMON_FLAGS, REFERENCE, library_flags, targets

pytestmark = pytest.mark.slow

NATIVE = Path(__file__).parents[1] / "native"
SOURCES = Path(library.__file__).parent / "csrc"
SANITIZERS = "-O0 -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all"
OWN_TARGETS = targets(platform.machine())
#: A build that differs from an older one by instructions that emulated.h can stand in for.
OLDER = {"vnni_bf16": "avx512", "vnni": "avx512", "avx_vnni": "avx2"}
# Rounding to 16 or 8 bits turns the last bit of an fp32 sum into a larger difference.
TOLERANCES = {
    "product-int8": 0,
    "product-int4": 0,
    "ranks-float32": 0,
    "pass-float16": 3e-3,
    "pass-bfloat16": 0.03,
    "pass-int8": 0.05,
    "pass-int4": 0.05,
    "pass-block4": 0.05,
    "pass-reordered": 0.05,
}


def run_cases(folder, flags, compiler="g++", runner=()):
    for tool in (compiler, *runner):
        if not shutil.which(tool) and not os.environ.get("HF_AHSD_STRICT_BUILD"):
            pytest.skip(f"needs {tool}")
    flags, program = f"{COMMON_FLAGS} -pthread -Werror {flags}".split(), folder / "cases"
    includes = ["-I", SOURCES, "-I", NATIVE]
    subprocess.run([compiler, *flags, *includes, NATIVE / "cases.cpp", "-o", program], check=True)
    printed = subprocess.run([*runner, program], check=True, stdout=subprocess.PIPE, text=True)
    lines = map(str.split, printed.stdout.splitlines())
    return [(name, torch.tensor([*map(float, values)])) for name, *values in lines]


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    return run_cases(tmp_path_factory.mktemp("reference"), f"{OWN_TARGETS[REFERENCE]} {SANITIZERS}")


def assert_agree(found, expected):
    assert len(expected) > 70
    for (name, ours), (_, theirs) in zip(found, expected, strict=True):
        assert (ours - theirs).norm() <= TOLERANCES.get(name, 2e-5) * theirs.norm(), name


@pytest.mark.parametrize("name", [name for name in OWN_TARGETS if name != REFERENCE])
def test_a_build_agrees_with_the_reference_under_sanitizers(name, expected, tmp_path):
    runnable, flags = library.runnable_builds(), OWN_TARGETS[name]
    if name not in runnable:
        if OLDER.get(name) not in runnable:
            pytest.skip(f"this CPU cannot run {name}")
        flags = f"{OWN_TARGETS[OLDER[name]]} -include emulated.h -DEMULATE_{name}"
    assert_agree(run_cases(tmp_path, f"{flags} {SANITIZERS}"), expected)


def test_the_arm_build_agrees_with_the_reference(expected, tmp_path):
    flags = f"{targets('aarch64')['neon']} -O2 -static"
    assert_agree(run_cases(tmp_path, flags, "aarch64-linux-gnu-g++", ["qemu-aarch64"]), expected)


@pytest.mark.parametrize(
    ("target", "system", "name"),
    [
        ("aarch64-macos -mcpu=apple_m1", "darwin", "neon"),
        ("x86_64-macos", "darwin", "avx2"),
        ("x86_64-windows-gnu", "win32", "vnni_bf16"),
    ],
)
def test_clang_compiles_it_for_other_systems(target, system, name, tmp_path):
    """zig brings their headers. It takes a CPU's name in place of -march."""
    pytest.importorskip("ziglang")
    flags = library_flags(name, system, machine=target.partition("-")[0])
    flags = [flag for flag in flags if not flag.startswith(("-march", "-shared", "-dynamiclib"))]
    command = [sys.executable, "-m", "ziglang", "c++", "-target", *target.split(), *flags]
    command += ["-O0", "-Werror", "-c", SOURCES / "core.cpp", "-o", tmp_path / "core.o"]
    subprocess.run(command, check=True)
    assert b"ahsd_decode" in (tmp_path / "core.o").read_bytes()


@pytest.mark.skipif("avx2" not in OWN_TARGETS, reason="these are flags for x86")
def test_a_users_flags_neither_break_a_build_nor_add_to_its_instructions():
    users_flags = ["-march=cooperlake", "-mavxvnni", "-fstack-protector"]
    kept = library_flags("avx2", "linux", "x86_64", users_flags)
    assert set(users_flags) & set(kept) == {"-fstack-protector"}
    # A compiler's own defaults cannot be taken out.
    flags = [*library_flags(REFERENCE, "linux", "x86_64"), *users_flags, "-fsyntax-only"]
    subprocess.run(["g++", *flags, SOURCES / "core.cpp"], check=True)
