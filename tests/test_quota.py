"""A container's CPU quota, in control groups that are laid out as Linux does."""

from mxops._runtime import quota

import pytest

from processes import run_code

PERIOD = {"cpu,cpuacct/cpu.cfs_period_us": "100000\n"}
FIRST_VERSION = "5:cpuset:/other\n4:cpu,cpuacct:/docker/abc\n0::/\n"


def lay_out(root, membership, files):
    groups = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in {"proc/self/cgroup": membership, **groups}.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)


@pytest.mark.parametrize(
    ("membership", "files", "cores"),
    [
        ("0::/\n", {"cpu.max": "250000 100000\n"}, 2.5),
        ("0::/\n", {"cpu.max": "max 100000\n"}, None),
        ("0::/a/b\n", {"a/cpu.max": "50000 100000\n", "a/b/cpu.max": "400000 100000\n"}, 0.5),
        ("0::/a\n", {"b/cpu.max": "50000 100000\n"}, None),
        (FIRST_VERSION, {"cpu,cpuacct/cpu.cfs_quota_us": "300000\n", **PERIOD}, 3),
        (FIRST_VERSION, {"cpu,cpuacct/cpu.cfs_quota_us": "-1\n", **PERIOD}, None),
    ],
)
def test_the_quota(membership, files, cores, tmp_path):
    assert quota.cores(tmp_path) is None
    lay_out(tmp_path, membership, files)
    assert quota.cores(tmp_path) == cores


IN_A_CONTAINER = """
    import os, pathlib, sys
    for name in ("OMP_NUM_THREADS", "MXNET_OMP_MAX_THREADS"):
        os.environ.pop(name, None)
    os.sched_getaffinity = lambda process: range(64)
    read, root = pathlib.Path.read_text, sys.argv[1]
    pathlib.Path.read_text = lambda path, *more, **options: read(
        pathlib.Path(root + str(path)) if "cgroup" in path.parts else path, *more, **options
    )
    {}
    from mxops import _selfcheck
    facts = _selfcheck._describe()
    print(os.environ.get("MXNET_OMP_MAX_THREADS"), facts["Threads"], facts["CPU quota"])
"""


@pytest.mark.parametrize(
    ("first", "printed", "warns"),
    [
        ("", "1 1 1.5 cores", False),
        ("os.environ['OMP_NUM_THREADS'] = '3'", "None 3 1.5 cores", False),
        ("import numpy; vars(numpy).update(bool=bool, int=int); import mxnet", "None ", True),
    ],
)
def test_the_threads_keep_to_it(first, printed, warns, tmp_path):
    lay_out(tmp_path, "0::/\n", {"cpu.max": "150000 100000\n"})
    result = run_code(IN_A_CONTAINER.format(first), tmp_path)
    assert result.stdout.startswith(printed)
    assert ("32 threads on a CPU quota of 1.5 cores" in result.stderr) == warns
