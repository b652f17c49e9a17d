"""Runs the scenarios of endurance.py under time limits."""

import pytest

from processes import TESTS, succeed

on_both_paths = pytest.mark.parametrize("chosen", ["kernels", "nd"])


def scenario(name, threads=2, **variables):
    return succeed(TESTS / "endurance.py", name, OMP_NUM_THREADS=str(threads), **variables)


@on_both_paths
@pytest.mark.parametrize(
    "name",
    ["threads", "fork", "data_loader", "deep_chains", "import_twice", "beside_a_users_operators"],
)
def test_scenario(name, chosen):
    assert "overriding" not in scenario(name, MXOPS_BACKEND=chosen).stderr


@on_both_paths
def test_exit_finishes_pending_work(chosen):
    result = scenario("exit_with_work_pending", MXOPS_BACKEND=chosen)
    assert result.stdout.startswith("[last] forward")
    assert not result.stderr


@on_both_paths
@pytest.mark.parametrize("name", ["every_operator", "deep_chains"])
@pytest.mark.parametrize(
    "setting",
    ["MXNET_ENGINE_TYPE=NaiveEngine", "MXNET_CPU_WORKER_NTHREADS=1", "MXNET_CPU_WORKER_NTHREADS=4"],
)
def test_engine_settings(setting, name, chosen):
    scenario(name, MXOPS_BACKEND=chosen, **dict([setting.split("=")]))


@on_both_paths
def test_memory_stays_flat(chosen):
    scenario("flat_memory", threads=1, MXOPS_BACKEND=chosen, timeout=900)


@on_both_paths
def test_results_are_identical_across_runs_and_thread_counts(chosen):
    counts = (1, 2, 2, 3)
    lines = [scenario("digest", count, MXOPS_BACKEND=chosen).stdout.split() for count in counts]
    assert [int(threads) for threads, _ in lines] == list(counts)
    assert len({digest for _, digest in lines}) == 1
