"""The builds of the core, and the command that compiles one. setup.py reads this file too."""

from collections.abc import Sequence

#: Without contraction, floats round the same way wherever the compiler inlines them.
COMMON_FLAGS = "-std=c++17 -ffp-contract=off -fno-math-errno -fvisibility=hidden -Wall -Wextra"
#: Plain C++, which runs on any CPU. It is too slow to be chosen unasked.
REFERENCE = "reference"

_AVX2 = "-mavx2 -mfma -mf16c"
_AVX512 = f"{_AVX2} -mavx512f -mavx512bw -mavx512dq -mavx512vl"
_X86 = {
    "vnni_bf16": f"{_AVX512} -mavx512vnni -mavx512bf16",
    "vnni": f"{_AVX512} -mavx512vnni",
    "avx512": _AVX512,
    "avx_vnni": f"{_AVX2} -mavxvnni",
    "avx2": _AVX2,
}
_ARM = {"neon": "-march=armv8.2-a+dotprod"}
_BY_MACHINE = {"x86_64": _X86, "amd64": _X86, "aarch64": _ARM, "arm64": _ARM}
#: With these a build would use instructions beyond its name, and crash on a CPU that has only that.
_INSTRUCTION_FLAGS = ("-march=", "-mcpu=", "-mavx", "-mamx", "-mfma", "-mf16c", "-mbmi")
_BY_SYSTEM = {"win32": "-shared", "darwin": "-dynamiclib"}
_ON_OTHER_SYSTEMS = "-shared -fPIC -pthread"


def targets(machine: str) -> dict[str, str]:
    """The compiler's flags for each instruction set of this kind of CPU, fastest first."""
    return _BY_MACHINE.get(machine.lower(), {}) | {REFERENCE: "-DAHSD_REFERENCE"}


def library_flags(
    name: str, system: str, machine: str, users_flags: Sequence[str] = ()
) -> list[str]:
    """The flags with which g++ or clang++ makes one build. `system` is as in `sys.platform`."""
    kept = [flag for flag in users_flags if not flag.startswith(_INSTRUCTION_FLAGS)]
    own = targets(machine)[name], COMMON_FLAGS, "-O3 -g0", _BY_SYSTEM.get(system, _ON_OTHER_SYSTEMS)
    return [*kept, *" ".join(own).split()]


def library_file(name: str, system: str) -> str:
    """A build's file name, as setuptools names an extension for every version of Python."""
    return f"{name}.pyd" if system == "win32" else f"{name}.abi3.so"
