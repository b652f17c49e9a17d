"""Runs the scenarios of endurance.py under time limits."""

import pytest

from processes import TESTS, succeed

on_both_paths = pytest.mark.parametrize("chosen", ["kernels", "nd"])


def scenario(*names, threads=2, **variables):
    return succeed(TESTS / "endurance.py", *names, OMP_NUM_THREADS=str(threads), **variables)


@on_both_paths
@pytest.mark.parametrize(
    "names",
    ["threads deep_chains beside_a_users_operators", "fork data_loader import_twice"],
)
def test_scenarios(names, chosen):
    """Threads come first, to race for all that is made at first use."""
    assert "overriding" not in scenario(*names.split(), MXOPS_BACKEND=chosen).stderr


def test_fork_lets_a_finished_python_operator_be_deleted():
    scenario("fork_as_an_operator_is_deleted")


@on_both_paths
def test_exit_finishes_pending_work(chosen):
    result = scenario("exit_with_work_pending", MXOPS_BACKEND=chosen)
    assert result.stdout.startswith("[last] forward")
    assert not result.stderr


@on_both_paths
@pytest.mark.parametrize(
    "setting",
    ["MXNET_ENGINE_TYPE=NaiveEngine", "MXNET_CPU_WORKER_NTHREADS=1", "MXNET_CPU_WORKER_NTHREADS=4"],
)
def test_engine_settings(setting, chosen):
    scenario("deep_chains", "every_operator", MXOPS_BACKEND=chosen, **dict([setting.split("=")]))


@on_both_paths
@pytest.mark.slow
def test_memory_stays_flat(chosen):
    # Python then allocates through malloc, which counts no freed block as being in use.
    exactly = {"PYTHONMALLOC": "malloc", "GLIBC_TUNABLES": "glibc.malloc.tcache_count=0"}
    scenario("flat_memory", threads=1, MXOPS_BACKEND=chosen, **exactly)


@on_both_paths
@pytest.mark.slow
def test_results_are_identical_across_runs_and_thread_counts(chosen):
    counts = (1, 2, 2, 3)
    lines = [
        scenario("digest", threads=count, MXOPS_BACKEND=chosen).stdout.split() for count in counts
    ]
    assert [int(threads) for threads, _ in lines] == list(counts)
    assert len({digest for _, digest in lines}) == 1
