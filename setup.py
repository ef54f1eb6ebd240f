"""Builds icl_engine._native with CMake and ninja. Everything else is in pyproject.toml."""

import subprocess
import sys
from pathlib import Path

import pybind11
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext


class CMakeBuild(build_ext):
    def build_extension(self, extension: Extension) -> None:
        output = Path(self.get_ext_fullpath(extension.name)).resolve().parent
        options = {
            "CMAKE_BUILD_TYPE": "Release",
            "CMAKE_LIBRARY_OUTPUT_DIRECTORY": output,
            "Python_EXECUTABLE": sys.executable,
            "pybind11_DIR": pybind11.get_cmake_dir(),
        }
        definitions = [f"-D{name}={value}" for name, value in options.items()]
        # --fresh: a cache from an earlier build names tools in a build environment that is gone.
        subprocess.run(
            ["cmake", "--fresh", "-GNinja", "-S.", "-B", self.build_temp, *definitions], check=True
        )
        subprocess.run(["cmake", "--build", self.build_temp], check=True)


setup(ext_modules=[Extension("icl_engine._native", sources=[])], cmdclass={"build_ext": CMakeBuild})
