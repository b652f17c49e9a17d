"""The examples find their data however it was unpacked, and notice when a write fails."""

import gzip
import resource

import mxnet as mx
import numpy as np
import pytest

import image_sets
from checkpoints import export_atomically
from test_train_script import IMAGES, LABELS, idx

FILES = {
    f"{part}-{kind}-idx{array.ndim}-ubyte": idx(array)
    for part in ("train", "t10k")
    for kind, array in (("images", IMAGES), ("labels", LABELS))
}


@pytest.mark.parametrize(
    "places",
    [
        ["{name}", "{name}.gz"],
        ["{dotted}", "{name}.gz"],  # The name inside the original archives.
        ["{name}/{dotted}"],  # Each unpacked into a folder of its own.
        ["{name}/{dotted}", "{name}.gz"],
        ["{name}/{name}", "{dotted}"],
        ["{name}", "._{name}", "{name}.gz.md5"],
    ],
    ids=" ".join,
)
def test_mnist_as_unpackers_leave_it(places, tmp_path):
    for name, content in FILES.items():
        for place in places:
            path = tmp_path / place.format(name=name, dotted=name.replace("-idx", ".idx"))
            path.parent.mkdir(exist_ok=True)
            path.write_bytes(gzip.compress(content) if path.suffix == ".gz" else content)
    for split in image_sets.read_folder(tmp_path):
        np.testing.assert_allclose(split.images[:, 0] * 255, IMAGES, atol=1e-4)
        np.testing.assert_array_equal(split.labels, LABELS)


def test_two_sets_in_one_folder(tmp_path):
    for name, content in FILES.items():
        for prefix in ("emnist-digits-", "emnist-letters-"):
            (tmp_path / f"{prefix}{name}").write_bytes(content)
    with pytest.raises(image_sets.DataError, match=r"more than one set: .*digits.* and .*letters"):
        image_sets.read_folder(tmp_path)


def dense(units):
    net = mx.gluon.nn.Dense(units, in_units=8, prefix="net_")
    net.initialize()
    net.hybridize()
    net(mx.nd.ones((1, 8))).wait_to_read()
    return net


@pytest.mark.parametrize("units", [1, 1000], ids=["in the symbol", "in the parameters"])
@pytest.mark.parametrize("missing", [1, 300])
def test_a_disk_that_fills_during_an_export(units, missing, tmp_path):
    def contents():
        return {path.name: path.read_bytes() for path in tmp_path.iterdir()}

    export_atomically(dense(units), tmp_path / "model")
    before, net = contents(), dense(units)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (max(map(len, before.values())) - missing, limits[1]))
    try:
        with pytest.raises(OSError, match="model"):
            export_atomically(net, tmp_path / "model")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert contents() == before
