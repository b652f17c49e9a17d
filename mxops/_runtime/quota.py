"""Keeps the threads within a container's CPU quota, of which MXNet knows nothing."""

from __future__ import annotations

import contextlib
import os
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path

THREAD_LIMIT = "MXNET_OMP_MAX_THREADS"


def cores(root: Path = Path("/")) -> float | None:
    """The tightest quota of this process's control groups, if they have one."""
    quotas = []
    for group in _control_groups(root):
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            # Without a quota, the first of the two numbers is "max" or -1.
            with contextlib.suppress(OSError, ValueError):
                time, period = " ".join((group / name).read_text() for name in names).split()
                quotas.append(int(time) / int(period))
    return min((quota for quota in quotas if quota > 0), default=None)


def _control_groups(root: Path) -> Iterator[Path]:
    """With their ancestors. A container may see its own group as the topmost."""
    with contextlib.suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or "cpu" in controllers.split(","):
                group = Path(path.lstrip("/"))
                for each in (group, *group.parents):
                    yield root / "sys/fs/cgroup" / controllers / each


def limit_threads() -> None:
    """MXNet reads its limit as it loads, and the kernels follow it. A user's own setting stands."""
    if "OMP_NUM_THREADS" in os.environ or THREAD_LIMIT in os.environ or (quota := cores()) is None:
        return
    allowed, by_default = max(1, int(quota)), len(os.sched_getaffinity(0)) // 2
    if allowed >= by_default:
        return
    if "mxnet" in sys.modules:
        warnings.warn(
            f"mxops: MXNet runs {by_default} threads on a CPU quota of {quota:g} cores, which is "
            f"slow. Import mxops before mxnet, or set OMP_NUM_THREADS={allowed}.",
            RuntimeWarning,
            stacklevel=1,
        )
    else:
        os.environ[THREAD_LIMIT] = str(allowed)
