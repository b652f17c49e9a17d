import gc
import os

import mxops.compat  # noqa: F401
from mxops._runtime import backend as backends

import hypothesis
import mxnet as mx
import numpy as np
import pytest

from models import imported
from processes import ONEDNN_CACHE, ROOT
from quantizing import Eager

# With it, one test's BatchNorm can crash another's (docs/limits.md). New processes get it back.
os.environ[ONEDNN_CACHE] = "0"

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")

GPUS = backends.usable_gpus()
ON_GPU = ["gpu"] if GPUS else []


def pytest_collection_modifyitems(items):
    """A slow test at the end would keep one worker busy after the others have finished."""
    items.sort(key=lambda item: item.get_closest_marker("slow") is None)
    # Or the collector would walk through these thousands of tests again and again.
    gc.freeze()


def running_on(name):
    chosen, device = (backends.ND, GPUS[0]) if name == "gpu" else (name, mx.cpu())
    with backends.using(chosen), device:
        yield name


@pytest.fixture(params=[*backends.general_sets(), backends.ND, *ON_GPU])
def backend(request):
    """Every instruction set that this processor has, the nd formulas, and a GPU if there is one."""
    yield from running_on(request.param)


@pytest.fixture(params=[backends.instruction_sets()[-1], backends.ND, *ON_GPU])
def path(request):
    """Like `backend`, with only the best instruction set."""
    yield from running_on(request.param)


@pytest.fixture
def family(path):
    """Like `backend`, with all instruction sets in one test, for `Sample.check_on`."""
    return [backends.ND] if backends.current() == backends.ND else backends.general_sets()


@pytest.fixture(params=[mx.cpu(), *GPUS], ids=str)
def device(request):
    """For graphs that have none of our nodes."""
    with request.param:
        yield request.param


@pytest.fixture(autouse=True, scope="session")
def own_cache_of_kernels():
    """All workers and runs share it. An entry's name is a hash of all that it was built from."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(ROOT / "build" / "cache"))
        yield


@pytest.fixture(autouse=True)
def seeded():
    """Or initial weights would depend on the tests that a worker has run before."""
    np.random.seed(0)
    mx.random.seed(0)


@pytest.fixture(autouse=True)
def no_errors_left_behind():
    yield
    mx.nd.waitall()


@pytest.fixture(params=["blocks", "checkpoint"])
def stored(request, tmp_path):
    """Gives a net as it is, or as a SymbolBlock."""
    return lambda net, *x: net if request.param == "blocks" else imported(net, tmp_path, *x)


@pytest.fixture(params=["blocks", "checkpoint", "eager"])
def held(request, tmp_path):
    """The same, or in a block that has no graph."""
    forms = {"blocks": lambda net, *x: net, "eager": lambda net, *x: Eager(net)}
    return forms.get(request.param, lambda net, *x: imported(net, tmp_path, *x))
