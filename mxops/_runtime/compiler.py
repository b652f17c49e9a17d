"""Compiles the kernels of users' formulas, and keeps them in the user's cache folder."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
import warnings
from pathlib import Path

from mxops._runtime import bridge
from mxops._runtime.backend import general_set
from mxops._runtime.compiler_flags import COMMON_FLAGS, INSTRUCTION_SETS, KERNEL_FLAGS

HEADERS = Path(__file__).with_name("include")
DIGEST_BYTES = hashlib.sha256().digest_size
TIME_LIMIT = 600

_has_warned = False


class CompilerError(ValueError):
    """There is no compiler, or it gave nothing that loads."""


@functools.cache
def can_build(source: str, instruction_set: str) -> bool:
    """Warns the first time that it can't."""
    global _has_warned
    try:
        library(source, instruction_set)
    except CompilerError as error:
        if not _has_warned:
            _has_warned = True
            message = f"mxops: your operators run on nd operators, more slowly, because {error}"
            warnings.warn(message, RuntimeWarning, stacklevel=1)
        return False
    return True


@functools.cache
def library(source: str, instruction_set: str) -> bridge.KernelLibrary:
    flags = [*COMMON_FLAGS, *KERNEL_FLAGS, *INSTRUCTION_SETS[general_set(instruction_set)]]
    kernels = _digest(source, flags, platform.machine(), _headers())
    wanted, *options = shlex.split(os.environ.get("CXX", "")) or ["c++"]
    program = shutil.which(wanted)
    if program is None:
        return _built_by_any_compiler(kernels, wanted)
    command = [program, *options, *flags, "-w", "-fPIC", "-shared"]
    # A compiler that is upgraded in place has another size or time.
    status = Path(program).stat()
    name = f"{kernels}-{_digest(command, status.st_size, status.st_mtime_ns)}.so"
    with contextlib.suppress(OSError, ImportError, RuntimeError):
        entry = _private_cache() / name
        if not _is_whole(entry):
            with tempfile.TemporaryDirectory(dir=entry.parent) as scratch:
                _compile(command, source, Path(scratch, name)).replace(entry)
        return bridge.KernelLibrary(entry)
    try:
        with tempfile.TemporaryDirectory() as scratch:
            return bridge.KernelLibrary(_compile(command, source, Path(scratch, name)))
    except (OSError, ImportError) as error:
        raise CompilerError(f"their kernels cannot be built and loaded: {error}") from None


def _built_by_any_compiler(kernels: str, missing: str) -> bridge.KernelLibrary:
    with contextlib.suppress(OSError, RuntimeError):
        for entry in filter(_is_whole, sorted(_private_cache().glob(f"{kernels}-*.so"))):
            with contextlib.suppress(ImportError):
                return bridge.KernelLibrary(entry)
    raise CompilerError(
        f"the cache has no kernels for this formula and dtype, and the C++ compiler {missing!r} "
        "is missing; install one, or name it in CXX"
    )


def _digest(*facts: object) -> str:
    return hashlib.sha256(repr(facts).encode()).hexdigest()


@functools.cache
def _headers() -> str:
    paths = [
        *HEADERS.glob("kernels/*.h"),
        *HEADERS.glob("simd/*.h"),
        HEADERS / "kernels/registry.cpp",
    ]
    return _digest(*(path.read_bytes() for path in sorted(paths)))


def _private_cache() -> Path:
    """What is in it gets run, so nobody else may be able to write there."""
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").absolute() / "mxops"
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    status = folder.stat()
    if status.st_uid != os.geteuid() or status.st_mode & 0o022:
        raise PermissionError(folder)
    return folder


def _is_whole(entry: Path) -> bool:
    """Loading a library that was cut short would crash."""
    content = entry.read_bytes() if entry.is_file() else b""
    return hashlib.sha256(content[:-DIGEST_BYTES]).digest() == content[-DIGEST_BYTES:]


def _compile(command: list[str], source: str, target: Path) -> Path:
    """The library ends in a hash of itself, which the loader ignores."""
    try:
        subprocess.run(
            [*command, f"-I{HEADERS}", "-x", "c++", "-", "-o", target],
            input=source.encode(),
            capture_output=True,
            check=True,
            timeout=TIME_LIMIT,
            close_fds=False,  # Then Python never forks, which would hang inside a CustomOp.
        )
    except subprocess.SubprocessError as error:
        said = (getattr(error, "stderr", None) or b"").decode(errors="replace")[:500].strip()
        raise CompilerError(f"{command[0]} failed: {said or 'it said nothing'}") from None
    content = target.read_bytes()
    target.write_bytes(content + hashlib.sha256(content).digest())
    return target
