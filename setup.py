"""Builds the bridge, the host patch, and one kernel library per instruction set."""

from __future__ import annotations

import ctypes
import importlib.util
import os
import platform
import runpy
import shlex
import subprocess
import sys
from collections.abc import Iterable
from importlib.metadata import version
from pathlib import Path
from typing import Any, cast

import ninja
from ninja.ninja_syntax import Writer, escape
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

ON_X86 = platform.machine() == "x86_64"

FLAGS = runpy.run_path(str(Path(__file__).parent / "mxops" / "_runtime" / "compiler_flags.py"))
COMMON_FLAGS, KERNEL_FLAGS = FLAGS["COMMON_FLAGS"], FLAGS["KERNEL_FLAGS"]
INSTRUCTION_SETS = FLAGS["INSTRUCTION_SETS"] if ON_X86 else {"baseline": []}
EXTENDED = FLAGS["EXTENDED"]
# Two numbers that were just stored cannot be loaded as one until the stores before them are done.
ENGINE_FLAGS = ["-fno-tree-slp-vectorize"]
# Or GCC would work out anew, after each inner loop, where its pointers have ended.
ENGINE_FLAGS += ["-fno-tree-scev-cprop"]
REGISTRY = "cpp/kernels/registry.cpp"

# As MXNet's wheels were built, less what their headers can do without.
HOST_ABI_FLAGS = [
    "-D_GLIBCXX_USE_CXX11_ABI=0",
    "-DMSHADOW_STAND_ALONE=1",
    *(f"-DMSHADOW_USE_{feature}=0" for feature in ("CUDA", "MKL", "CBLAS", "F16C")),
]
# The bridge keeps to the stable ABI of the oldest Python, so one wheel serves all.
OLDEST_PYTHON = 3, 9
LIBRARIES = "mxops._runtime.lib"
PATCH = "cpp/host/patch.cpp"
# pip's own folder is new each time, and would keep no object for the next build.
OBJECTS = Path("build", "objects")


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
    operators = "kernels/registry.cpp" if instruction_set in EXTENDED else "kernels/*.cpp"
    return [*files(operators), *files("engine/**/*.cpp")]


def compiled_as(source: str, instruction_set: str) -> str:
    """The plainest set that gives the same code. Libraries share that object."""
    path = Path(source)
    if path.name == "tiles.cpp":
        return "amx" if instruction_set == "amx" else "baseline"
    if path.name == "products.cpp":
        return "avx512popcnt" if instruction_set == "amx" else instruction_set
    is_vectorized = path.parent.name in ("kernels", "vector") and source != REGISTRY
    return str(EXTENDED.get(instruction_set, instruction_set)) if is_vectorized else "baseline"


def extension(name: str, sources: list[str], flags: list[str], *, host: bool) -> Extension:
    """With `host`, it names libmxnet.so as a dependency, which the imported MXNet then meets."""
    mxnet = mxnet_folder()
    headers = ["-isystem", str(mxnet / "include")] if host else []
    return Extension(
        name,
        sources,
        extra_compile_args=["-Icpp", *COMMON_FLAGS, *flags, *headers],
        extra_link_args=["-fopenmp", *([f"-L{mxnet}", "-lmxnet"] if host else [])],
        py_limited_api=True,
    )


def extensions() -> list[Extension]:
    kernels = [
        extension(f"{LIBRARIES}.{name}", kernel_sources(name), KERNEL_FLAGS, host=False)
        for name in INSTRUCTION_SETS
    ]
    sources = [
        "mxops/_runtime/bridge.pyx",
        *(name for name in files("host/*.cpp") if name != PATCH),
    ]
    bridge = extension("mxops._runtime.bridge", sources, [], host=True)
    patch = extension(f"{LIBRARIES}.patch", [PATCH], HOST_ABI_FLAGS, host=True)
    return [*kernels, bridge, *([patch] if ON_X86 else [])]


def words(arguments: Iterable[str]) -> str:
    return str(escape(shlex.join(arguments)))


class BuildWithNinja(build_ext):
    """Ninja repeats a step when its command changes, or a file that it has read."""

    def build_extensions(self) -> None:
        self.extensions[:] = filter(self.is_known, self.extensions)
        OBJECTS.mkdir(parents=True, exist_ok=True)
        steps = OBJECTS / "build.ninja"
        with steps.open("w") as output:
            writer = Writer(cast(Any, output))  # Its stub wants a string.
            self.write_rules(writer)
            libraries = [self.write_steps(writer, each) for each in self.extensions]
        command = [str(Path(ninja.BIN_DIR, "ninja")), "-f", str(steps)]
        if self.force:
            subprocess.run([*command, "-t", "clean"], check=True)
        jobs = self.parallel or len(os.sched_getaffinity(0))
        # An environment's Python has several names, and the one in use must not change a command.
        variables = {**os.environ, "PYTHON": sys.executable}
        if subprocess.run([*command, f"-j{jobs}"], env=variables, check=False).returncode:
            raise SystemExit("mxops could not be compiled. The compiler's messages are above.")
        for each, library in zip(self.extensions, libraries):
            target = Path(self.get_ext_fullpath(each.name))
            target.parent.mkdir(parents=True, exist_ok=True)
            self.copy_file(library, str(target))

    def is_known(self, library: Extension) -> bool:
        """An older compiler builds the instruction sets of its time."""
        name = library.name.rpartition(".")[2]
        if name not in EXTENDED:
            return True
        trial = [*self.compiler.compiler_so_cxx, *INSTRUCTION_SETS[name], "-xc++", "-E", os.devnull]
        return subprocess.run(trial, capture_output=True, check=False).returncode == 0

    def write_rules(self, writer: Writer) -> None:
        """A command ends in its tool's version, as a comment, so that an upgrade changes it."""
        compiler, linker = self.compiler.compiler_so_cxx, self.compiler.linker_so_cxx
        release = subprocess.check_output([*compiler, "--version"], text=True).partition("\n")[0]
        writer.variable("builddir", str(OBJECTS))
        writer.rule(
            "cython",
            f'"$$PYTHON" -m cython --cplus $in -o $out # {version("cython")}',
            "Translating $in",
        )
        writer.rule(
            "compile",
            f"{words(compiler)} $flags -MD -MF $out.d -c $in -o $out # {escape(release)}",
            "Compiling $out",
            depfile="$out.d",
            deps="gcc",
        )
        writer.rule("link", f"{words(linker)} $in $flags -o $out", "Linking $out")

    def write_steps(self, writer: Writer, library: Extension) -> str:
        name = library.name.rpartition(".")[2]
        objects = []
        for source in library.sources:
            folder = compiled_as(source, name) if name in INSTRUCTION_SETS else name
            flags = [*library.extra_compile_args, *INSTRUCTION_SETS.get(folder, [])]
            flags += ENGINE_FLAGS if "engine" in Path(source).parts else []
            stem = OBJECTS / folder / Path(source).with_suffix("")
            objects.append(f"{stem}.o")
            if folder != name:  # That library has the step.
                continue
            if source.endswith(".pyx"):
                stable_abi = "-DPy_LIMITED_API=0x{:02x}{:02x}0000".format(*OLDEST_PYTHON)
                flags = [*flags, stable_abi, *(f"-I{headers}" for headers in self.include_dirs)]
                writer.build([f"{stem}.cpp"], "cython", [source])
                source = f"{stem}.cpp"
            writer.build([f"{stem}.o"], "compile", [source], variables={"flags": words(flags)})
        target = f"{OBJECTS / name}.so"
        writer.build([target], "link", objects, variables={"flags": words(library.extra_link_args)})
        return target

    def copy_extensions_to_source(self) -> None:
        Path(*LIBRARIES.split(".")).mkdir(exist_ok=True)
        # Python would prefer a bridge from an earlier build, if that is named for its version.
        wanted = {Path(self.get_ext_filename(each.name)) for each in self.extensions}
        for library in set(Path("mxops").rglob("*.so")) - wanted:
            library.unlink()
        super().copy_extensions_to_source()


if __name__ == "__main__":
    refuse_hopeless_systems()
    setup(
        ext_modules=extensions(),
        cmdclass={"build_ext": BuildWithNinja},
        options={"bdist_wheel": {"py_limited_api": "cp{}{}".format(*OLDEST_PYTHON)}},
    )
