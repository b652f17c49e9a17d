"""Drains the engine before exit and fork, where MXNet would wait for a Python operator forever."""

import atexit
import os

import mxnet as mx


def install() -> None:
    # Both run before MXNet's own handlers, and unlike those they let go of the GIL first.
    atexit.register(mx.nd.waitall)
    os.register_at_fork(before=mx.nd.waitall)
