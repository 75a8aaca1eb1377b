"""The instruction sets for which the core is compiled. setup.py reads this file too."""

#: Without contraction, floats round the same way wherever the compiler inlines them.
COMMON_FLAGS = (
    "-std=c++17 -ffp-contract=off -fno-math-errno -fvisibility=hidden -pthread -Wall -Wextra"
)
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


def targets(machine: str) -> dict[str, str]:
    """The compiler's flags for each instruction set of this kind of CPU, fastest first."""
    return _BY_MACHINE.get(machine.lower(), {}) | {REFERENCE: "-DAHSD_REFERENCE"}
