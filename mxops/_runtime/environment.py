"""Imports MXNet and the compiled bridge, or says what stands in the way."""

from __future__ import annotations

import importlib
import importlib.metadata
import importlib.util
import sys

from mxops._runtime import quota

import numpy as np

WHEELS = ("mxnet", "mxnet-cu112")
CUDA_LIBRARIES = ("libcu", "libnccl", "libnv")
SYSTEM_LIBRARIES = {
    "libgomp.so": ("libgomp1", "libgomp"),
    "libquadmath.so": ("libquadmath0", "libquadmath"),
    "libstdc++.so": ("libstdc++6", "libstdc++"),
}
"""What MXNet loads and a slim image may lack, with the packages of Debian and of Fedora."""


def import_host() -> None:
    _check_one_wheel()
    _prepare_numpy()
    quota.limit_threads()
    try:
        importlib.import_module("mxnet")
    except OSError as error:
        if advice := _about_missing_library(str(error)):
            raise ImportError(advice) from error
        raise
    if importlib.util.find_spec("mxops._runtime.bridge") is None:
        raise ImportError(
            "This copy of mxops has not been compiled. In a checkout, run pip install -e '.[cpu]', "
            "or start Python in another folder to use an installed copy."
        )


def _about_missing_library(error: str) -> str | None:
    if error.startswith(tuple(SYSTEM_LIBRARIES)):
        # The loader stops at the first, and the others are seldom there without it.
        debian, fedora = map(" ".join, zip(*SYSTEM_LIBRARIES.values()))
        return (
            f"MXNet needs a system library that is missing ({error}). On Debian or Ubuntu, run "
            f"apt-get install {debian}. On Fedora or Red Hat, run dnf install {fedora}."
        )
    if any(library in error for library in CUDA_LIBRARIES):
        return (
            f"This MXNet needs a CUDA library that is missing ({error}). Install NVIDIA's driver, "
            "CUDA 11, cuDNN 8 and NCCL and put them on LD_LIBRARY_PATH, or switch to the CPU "
            "build: pip uninstall mxnet-cu112 && pip install mxnet==1.9.1"
        )
    return None


def _is_installed(distribution: str) -> bool:
    return any(True for _ in importlib.metadata.distributions(name=distribution))


def _check_one_wheel() -> None:
    if importlib.util.find_spec("mxnet") is None:
        raise ImportError(
            "mxops needs MXNet 1.9.1. Install mxops with its [cpu] or [cu112] extra, or run "
            "pip install mxnet==1.9.1 (for CUDA 11: pip install mxnet-cu112==1.9.1)."
        )
    if all(map(_is_installed, WHEELS)):
        raise ImportError(
            "Both mxnet and mxnet-cu112 are installed, and they overwrite each other's files. "
            "Run pip uninstall mxnet mxnet-cu112, then install only one of them again."
        )


def _prepare_numpy() -> None:
    if int(np.__version__.partition(".")[0]) >= 2:
        wanted = "numpy<1.24" if sys.version_info < (3, 12) else "numpy<2"
        raise ImportError(
            f"MXNet 1.9.1 does not work with NumPy {np.__version__}. Run pip install '{wanted}'."
        )
    if np.lib.NumpyVersion(np.__version__) >= "1.24.0":
        # MXNet uses these aliases, which NumPy 1.24 removed. Python 3.12 has no older NumPy.
        vars(np).update(bool=bool, int=int)
