"""Builds the compiled core: one library for each instruction set, from the same source.

A library that fails to build is left out, unless HF_AHSD_STRICT_BUILD is set.
"""

import os
import platform
import runpy
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError

SOURCES = Path("hf_ahsd/kernels/csrc")
TARGETS = runpy.run_path("hf_ahsd/kernels/targets.py")  # importing the package needs torch
IS_STRICT = bool(os.environ.get("HF_AHSD_STRICT_BUILD"))
IS_WINDOWS = sys.platform == "win32"


def from_environment(*names: str) -> list[str]:
    text = " ".join(os.environ.get(name, "") for name in names)
    return [word.strip('"') for word in shlex.split(text, posix=not IS_WINDOWS)]


class BuildEach(build_ext):
    """It calls the compiler itself, since the core is a plain library and no Python module.

    setuptools would pick Microsoft's compiler on Windows, and two kinds of CPU at once on macOS.
    """

    def build_extensions(self) -> None:
        self.parallel = True
        super().build_extensions()

    def build_extension(self, extension: Extension) -> None:
        final = Path(self.get_ext_fullpath(extension.name))
        # In a folder of its own, since some linkers leave other files beside it.
        output = Path(self.build_temp, extension.name, final.name)
        output.parent.mkdir(parents=True, exist_ok=True)
        compiler = from_environment("CXX") or ["clang++" if IS_WINDOWS else "c++"]
        command = [*compiler, *extension.extra_compile_args, *extension.sources, "-o", output]
        try:
            subprocess.run(command, check=True)
        except (OSError, subprocess.CalledProcessError) as error:
            raise CompileError(f"{compiler[0]} could not build the core: {error}") from error
        final.parent.mkdir(parents=True, exist_ok=True)
        shutil.move(output, final)


def library(name: str) -> Extension:
    users_flags = from_environment("CFLAGS", "CXXFLAGS", "LDFLAGS")
    flags = TARGETS["library_flags"](name, sys.platform, platform.machine(), users_flags)
    return Extension(
        ".".join([*SOURCES.parts, name]),
        sources=[(SOURCES / "core.cpp").as_posix()],
        extra_compile_args=flags + ["-Werror"] * IS_STRICT,
        optional=not IS_STRICT,
        py_limited_api=True,
    )


setup(
    ext_modules=[library(name) for name in TARGETS["targets"](platform.machine())],
    cmdclass={"build_ext": BuildEach},
    options={"bdist_wheel": {"py_limited_api": "cp310"}},
)
