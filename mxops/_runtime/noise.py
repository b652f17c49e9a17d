"""Makes the operators' noise follow ``mx.random.seed``. cpp/host/noise.h derives it."""

from __future__ import annotations

import threading
from typing import Any

from mxops._runtime import bridge

import mxnet as mx

_seeded = False
_in_use = False


def ensure_seeded() -> None:
    """If MXNet was seeded before we were imported, or never, its generator gives the seed."""
    global _seeded, _in_use
    _in_use = True
    if not _seeded:
        with mx.autograd.pause():
            seed = int(mx.nd.random.randint(0, 2**31 - 1, ctx=mx.cpu()).asscalar())
        bridge.reseed(seed, False)
        _seeded = True


def _after_seeding(status: int, _function: Any, arguments: tuple[Any, ...]) -> int:
    global _seeded
    if isinstance(threading.current_thread(), threading._DummyThread):
        # Inside someone's CustomOp. That seeds its own thread alone, and must not wait for itself.
        return status
    if _in_use:
        # Passes that were pushed before the call belong to the old seed.
        mx.nd.waitall()
    bridge.reseed(getattr(arguments[0], "value", arguments[0]) % 2**64, True)
    _seeded = True
    return status


# ctypes calls `errcheck` after each call of a function, however the user reached it.
mx.base._LIB.MXRandomSeed.errcheck = _after_seeding
mx.base._LIB.MXRandomSeedContext.errcheck = _after_seeding
