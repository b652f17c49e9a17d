"""Builds the bridge, the host patch, and one kernel library per instruction set."""

from __future__ import annotations

import ctypes
import importlib.util
import os
import platform
import runpy
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from Cython.Build import cythonize
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

ON_X86 = platform.machine() == "x86_64"

FLAGS = runpy.run_path(str(Path(__file__).parent / "mxops" / "_runtime" / "compiler_flags.py"))
COMMON_FLAGS, KERNEL_FLAGS = FLAGS["COMMON_FLAGS"], FLAGS["KERNEL_FLAGS"]
INSTRUCTION_SETS = FLAGS["INSTRUCTION_SETS"] if ON_X86 else {"baseline": []}
# A library leaves out the kernels that would gain little from it. They are found in an earlier one.
LEFT_OUT = {"avx512vnni": "kernels"}

# As MXNet's wheels were built, less what their headers can do without.
HOST_ABI_FLAGS = [
    "-D_GLIBCXX_USE_CXX11_ABI=0",
    "-DMSHADOW_STAND_ALONE=1",
    *(f"-DMSHADOW_USE_{feature}=0" for feature in ("CUDA", "MKL", "CBLAS", "F16C")),
]
LIBRARIES = "mxops._runtime.lib"
PATCH = "cpp/host/patch.cpp"


def mxnet_folder() -> Path:
    """Finds MXNet without importing it, which the build's NumPy may not allow."""
    spec = importlib.util.find_spec("mxnet")
    if spec is None or spec.origin is None:
        raise SystemExit("Building mxops needs MXNet's headers: pip install mxnet==1.9.1")
    return Path(spec.origin).parent


def refuse_hopeless_systems() -> None:
    """Before minutes of compiling."""
    if platform.system() != "Linux":
        raise SystemExit(f"mxops needs Linux, and this is {platform.system()}.")
    if not ON_X86:
        try:
            ctypes.CDLL(str(mxnet_folder() / "libmxnet.so"))
        except OSError as error:
            raise SystemExit(
                f"MXNet does not load on this {platform.machine()} machine: {error}. Its Arm wheel "
                "needs Arm Performance Libraries, which it does not ship. Put them on "
                "LD_LIBRARY_PATH, or build MXNet yourself and use pip's --no-build-isolation."
            ) from None


def files(pattern: str) -> list[str]:
    return sorted(str(path) for path in Path("cpp").glob(pattern))


def kernel_sources(instruction_set: str) -> list[str]:
    folders = {"kernels", "packed"} - {LEFT_OUT.get(instruction_set)}
    sources = {source for folder in folders for source in files(f"{folder}/*.cpp")}
    return sorted(sources.union(files("kernels/registry.cpp")))


def extension(name: str, sources: list[str], flags: list[str], *, host: bool) -> Extension:
    """With `host`, it names libmxnet.so as a dependency, which the imported MXNet then meets."""
    mxnet = mxnet_folder()
    return Extension(
        name,
        sources,
        language="c++",
        include_dirs=["cpp"],
        depends=files("host/*.h" if host else "[kps]*/*.h") + files("kernels/call.h"),
        extra_compile_args=[*COMMON_FLAGS, *flags, "-isystem", str(mxnet / "include")],
        extra_link_args=["-fopenmp", *([f"-L{mxnet}", "-lmxnet"] if host else [])],
    )


def extensions() -> list[Extension]:
    kernels = [
        extension(f"{LIBRARIES}.{name}", kernel_sources(name), KERNEL_FLAGS + flags, host=False)
        for name, flags in INSTRUCTION_SETS.items()
    ]
    sources = [
        "mxops/_runtime/bridge.pyx",
        *(name for name in files("host/*.cpp") if name != PATCH),
    ]
    bridge = extension("mxops._runtime.bridge", sources, [], host=True)
    patch = extension(f"{LIBRARIES}.patch", [PATCH], HOST_ABI_FLAGS, host=True)
    return [*kernels, *cythonize([bridge], build_dir="build"), *([patch] if ON_X86 else [])]


class BuildSideBySide(build_ext):
    """The kernel libraries share their sources, so each needs its own folder of objects."""

    build_temp: str

    def build_extensions(self) -> None:
        compile_sources = self.compiler.compile

        def compile_in_parallel(sources: list[str], **options: object) -> list[str]:
            with ThreadPoolExecutor(os.cpu_count()) as pool:
                objects = pool.map(lambda source: compile_sources([source], **options), sources)
                return [path for (path,) in objects]

        self.compiler.compile = compile_in_parallel
        root = self.build_temp
        for each in self.extensions:
            self.build_temp = str(Path(root, each.name))
            self.build_extension(each)

    def copy_extensions_to_source(self) -> None:
        Path(*LIBRARIES.split(".")).mkdir(exist_ok=True)
        super().copy_extensions_to_source()


if __name__ == "__main__":
    refuse_hopeless_systems()
    setup(ext_modules=extensions(), cmdclass={"build_ext": BuildSideBySide})
