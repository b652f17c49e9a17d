"""Drains the engine before exit and fork, where MXNet would wait for a Python operator forever."""

import atexit
import os

from mxops._runtime import host_patch

import mxnet as mx


def _drain() -> None:
    try:
        mx.nd.waitall()
    finally:
        host_patch.renew_threads()


def install() -> None:
    # Both run before MXNet's own handlers, and unlike those they let go of the GIL first.
    atexit.register(_drain)
    os.register_at_fork(before=_drain)
