"""The examples find their data however it was unpacked."""

import gzip

import numpy as np
import pytest

import image_sets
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
