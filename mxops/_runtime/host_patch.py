"""Loads cpp/host/patch.cpp into the MXNet builds that it is known to fit."""

from __future__ import annotations

import ctypes
import os
import time
import warnings
from pathlib import Path

from mxops._runtime import backend, bridge

import mxnet as mx

SWITCH = "MXOPS_HOST_PATCH"
ACTIVE = "active"
KNOWN_BUILD_IDS = {
    "472988f6268780302be9ee15d6c53d9a07b534f5": "mxnet 1.9.1, x86-64",
    "9523fbda21d9ef14722537c1896afda0cdd1778e": "mxnet-cu112 1.9.1, x86-64",
}

state = "not installed"


def known_build() -> str | None:
    """Recognises libmxnet.so by the linker's hash of it, a note in the file's first page."""
    try:
        with Path(mx.base._LIB._name).open("rb") as library:
            header = library.read(4096).hex()
    except OSError:
        return None
    return next((name for key, name in KNOWN_BUILD_IDS.items() if key in header), None)


def _try_install() -> str:
    if os.environ.get(SWITCH, "").strip().lower() in ("0", "off", "false"):
        return f"turned off by {SWITCH}"
    if known_build() is None:
        return "not installed, because this MXNet build is not recognised"
    try:
        install_patch = ctypes.CDLL(str(backend.library_path("patch"))).mxops_install_patch
    except OSError as error:
        return f"not installed, because it could not be loaded: {error}"
    install_patch.argtypes = (ctypes.c_void_p, ctypes.c_bool)
    install_patch.restype = ctypes.c_bool
    if not install_patch(bridge.patch_hooks(), not mx.runtime.Features().is_enabled("CUDA")):
        return "not installed, because something else has changed MXNet's Custom operator"
    return ACTIVE


def renew_threads() -> None:
    """Replaces MXNet's threads by idle ones, which can be joined without letting go of the GIL."""
    if state == ACTIVE:
        keeping_the_gil = ctypes.PyDLL(str(backend.library_path("patch")))
        keeping_the_gil.mxops_renew_threads(ctypes.CFUNCTYPE(None)(lambda: time.sleep(0.001)))


def is_exposed() -> bool:
    """Whether a Custom operator can be handed freed memory in this process."""
    has_onednn = mx.runtime.Features().is_enabled("MKLDNN")
    turned_off = os.environ.get("MXNET_MKLDNN_ENABLED", "").strip().lower() in ("0", "false")
    return state != ACTIVE and has_onednn and not turned_off


def install() -> None:
    global state
    state = _try_install()
    if is_exposed():
        warnings.warn(
            f"mxops: the host patch is {state}. Without it, a Custom operator beside a convolution "
            "reads freed memory and can silently give wrong numbers. Set MXNET_MKLDNN_ENABLED=0 "
            "to be safe.",
            RuntimeWarning,
            stacklevel=2,
        )
