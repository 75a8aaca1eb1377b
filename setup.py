"""Builds the compiled core: one library for each instruction set, from the same source.

A library that fails to build is left out, unless HF_AHSD_STRICT_BUILD is set.
"""

import copy
import os
import platform
import runpy
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

SOURCES = Path("hf_ahsd/kernels/csrc")
TARGETS = runpy.run_path("hf_ahsd/kernels/targets.py")  # importing the package needs torch
IS_STRICT = bool(os.environ.get("HF_AHSD_STRICT_BUILD"))


class BuildEach(build_ext):
    def build_extensions(self) -> None:
        self.parallel = True
        super().build_extensions()

    def build_extension(self, extension: Extension) -> None:
        own = copy.copy(self)  # or all would write the same object file
        own.build_temp = str(Path(self.build_temp, extension.name))
        build_ext.build_extension(own, extension)


def library(name: str, flags: str) -> Extension:
    flags += f" {TARGETS['COMMON_FLAGS']} -O3 -g0 -fno-wrapv {'-Werror' * IS_STRICT}"
    return Extension(
        ".".join([*SOURCES.parts, name]),
        sources=[(SOURCES / "core.cpp").as_posix()],
        depends=[header.as_posix() for header in SOURCES.glob("*.h")],
        extra_compile_args=flags.split(),
        extra_link_args=["-pthread"],
        optional=not IS_STRICT,
        py_limited_api=True,  # it uses nothing of Python's
    )


setup(
    ext_modules=[library(*each) for each in TARGETS["targets"](platform.machine()).items()],
    cmdclass={"build_ext": BuildEach},
    options={"bdist_wheel": {"py_limited_api": "cp310"}},
)
