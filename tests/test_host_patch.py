"""The host patch, and life without it. MALLOC_PERTURB_ makes freed memory look wrong."""

import mxops
from mxops._runtime import host_patch

import mxnet as mx
import numpy as np
import pytest

from processes import TESTS, run, run_code, succeed

SCRIPT = TESTS / "beside_convolutions.py"
ALL_RIGHT = "mxops 0\nuser 0\nshared 0\n"
UNKNOWN_BUILD = """
    import pathlib
    real_open = pathlib.Path.open
    pathlib.Path.open = lambda path, *args, **options: real_open(
        pathlib.Path("/dev/null") if path.name == "libmxnet.so" else path, *args, **options
    )
    import mxops, modes
    from mxops._runtime import host_patch
    from samples import TABLES, Sample
    for table in TABLES:
        for mode in modes.MODES.values():
            Sample.of(table, table.cases[0]).check(mode)
    import mxnet as mx
    net = mx.gluon.nn.HybridSequential()
    net.add(mxops.nn.QDense(3))
    net.initialize()
    net.hybridize()
    assert net(mx.nd.ones((2, 5))).shape == (2, 3)
    print(host_patch.state)
"""


def test_it_is_active():
    assert host_patch.state == host_patch.ACTIVE


@pytest.mark.parametrize("chosen", ["kernels", "nd"])
def test_custom_operators_are_right_beside_convolutions(chosen):
    assert succeed(SCRIPT, MALLOC_PERTURB_="165", MXOPS_BACKEND=chosen).stdout == ALL_RIGHT


def test_they_are_wrong_without_it():
    result = run(SCRIPT, MALLOC_PERTURB_="165", MXOPS_HOST_PATCH="0")
    assert "turned off by MXOPS_HOST_PATCH" in result.stderr
    assert "mxops 0\n" not in result.stdout
    assert result.stdout.startswith("mxops ") or "Segmentation fault" in result.stderr


def test_turning_onednn_off_is_safe_and_silent():
    result = succeed(SCRIPT, MALLOC_PERTURB_="165", MXOPS_HOST_PATCH="0", MXNET_MKLDNN_ENABLED="0")
    assert result.stdout == ALL_RIGHT
    assert "mxops:" not in result.stderr


def test_an_unknown_build_gets_one_warning_and_working_operators():
    result = run_code(UNKNOWN_BUILD)
    assert result.stdout.endswith("not installed, because this MXNet build is not recognised\n")
    assert result.stderr.count("MXNET_MKLDNN_ENABLED=0") == 1
    assert "reads freed memory" in result.stderr


def test_writing_over_a_convolutions_output(path):
    x, weight = mx.nd.random.normal(shape=(1, 16, 8, 8)), mx.nd.random.normal(shape=(16, 16, 3, 3))
    y, same = (
        mx.nd.Convolution(x, weight, no_bias=True, kernel=(3, 3), num_filter=16) for _ in "12"
    )
    mx.nd.Custom(y, op_type="mxops_channel_mean", broadcast=True, out=y)
    wanted = mxops.channel_mean(same.asnumpy(), broadcast=True)
    np.testing.assert_allclose(y.asnumpy(), wanted, rtol=1e-6)
