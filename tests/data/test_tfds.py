import io
import shutil
import socket
import struct

import numpy as np
import pytest
import tensorflow_datasets as tfds
from PIL import Image

from actbench.config import DataSettings
from actbench.data import memory, prepare_dataset
from actbench.errors import InputError
from tests.data.test_large_arrays import assert_same

PIXELS = np.random.default_rng(0).integers(0, 256, (330, 6, 6, 1), dtype=np.uint8)
PIXELS[:, 0, 0, 0], PIXELS[:, 0, 1, 0] = np.divmod(np.arange(330), 256)
NAMES = ("shirt", "boot", "bag")
SPLITS = {
    "plain": {"train": range(300), "test": range(300, 330)},
    "three": {"train": range(30), "validation": range(30, 42), "test": range(42, 48)},
    "hidden": {"train": range(30), "validation": range(30, 42), "test": range(42, 48)},
}


class ActbenchToy(tfds.core.GeneratorBasedBuilder):
    """Each image holds its own number in its first two pixels. Encoded PNGs prepare without TensorFlow."""

    VERSION = tfds.core.Version("1.0.0")
    BUILDER_CONFIGS = tuple(tfds.core.BuilderConfig(name=name) for name in SPLITS)

    def _info(self):
        features = {
            "picture": tfds.features.Image(shape=(6, 6, 1)),
            "kind": tfds.features.ClassLabel(names=NAMES),
            "weight": tfds.features.Scalar(np.float32),
        }
        return self.dataset_info_from_configs(
            features=tfds.features.FeaturesDict(features), supervised_keys=("picture", "kind")
        )

    def _split_generators(self, dl_manager):
        return {name: self._generate_examples(name, rows) for name, rows in SPLITS[self.builder_config.name].items()}

    def _generate_examples(self, split, rows):
        hidden = (self.builder_config.name, split) == ("hidden", "test")
        for row in rows:
            Image.fromarray(PIXELS[row, ..., 0]).save(png := io.BytesIO(), "PNG")
            yield row, {"picture": png.getvalue(), "kind": -1 if hidden else row % 3, "weight": row / 2}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    def refuse(*args):
        raise AssertionError("TFDS tried to reach the network")

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(socket.socket, "connect", refuse)
        patch.setattr(socket, "getaddrinfo", refuse)
        patch.setenv("TFDS_DATA_DIR", str(path := tmp_path_factory.mktemp("tfds")))
        for name in SPLITS:
            prepare_dataset(DataSettings(source=f"tfds:actbench_toy/{name}"), path)
        yield path


pytestmark = pytest.mark.usefixtures("folder")


def numbers(split):
    return split.x[:, 0, 0, 0].astype(int) * 256 + split.x[:, 0, 1, 0]


def test_validation_is_carved_from_train_and_the_official_test_split_is_kept(load):
    dataset = load("tfds:actbench_toy")
    train, val, test = dataset.splits.values()
    assert (sorted([*numbers(train), *numbers(val)]), len(val)) == (list(range(300)), 60)
    assert sorted(numbers(test)) == list(range(300, 330))
    for split in (train, val, test):
        np.testing.assert_array_equal(split.x, PIXELS[numbers(split)], strict=True)
        np.testing.assert_array_equal(split.y, numbers(split) % 3)
    assert (dataset.classes, dataset.warnings) == (NAMES, ())


def test_arrays_are_cached(load, monkeypatch):
    first = load("tfds:actbench_toy/plain:1.0.0")
    monkeypatch.delattr(tfds, "builder_from_directory")
    assert load("tfds:actbench_toy/plain").training.fingerprint == first.training.fingerprint


def test_another_feature_can_be_the_target(load):
    data = load("tfds:actbench_toy/three", target="weight", scale=False).training
    assert data.task.name == "regression"
    np.testing.assert_array_equal(data.train.y[:, 0], numbers(data.train) / 2)


def test_an_official_validation_split_is_sealed_if_there_is_no_labelled_test_split(load):
    assert sorted(numbers(load("tfds:actbench_toy/three").training.val)) == list(range(30, 42))
    dataset = load("tfds:actbench_toy/hidden")
    assert sorted(numbers(dataset.test)) == list(range(30, 42))
    assert numbers(dataset.training.val).max() < 30
    assert "has no labels" in dataset.warnings[0]


def test_tfrecord_files_are_read_without_tensorflow(load, folder, tmp_path):
    from array_record.python.array_record_module import ArrayRecordReader

    copy = shutil.copytree(folder / "actbench_toy/three", tmp_path / "own/actbench_toy/three") / "1.0.0"
    for path in list(copy.glob("*.array_record-*")):
        records = ArrayRecordReader(str(path)).read_all()
        framed = b"".join(struct.pack("<QI", len(record), 0) + record + bytes(4) for record in records)
        path.rename(str(path).replace(".array_record", ".tfrecord")).write_bytes(framed)
    info = copy / "dataset_info.json"
    info.write_text(info.read_text().replace("array_record", "tfrecord"))
    expected = load("tfds:actbench_toy/three").training.fingerprint
    assert load("tfds:actbench_toy/three", tfds_dir="own").training.fingerprint == expected

    next(copy.glob("*train.tfrecord*")).write_bytes(b"")
    with pytest.raises(InputError, match="0 of 30 examples"):
        load("tfds:actbench_toy/three", tfds_dir="own")


def test_data_that_will_not_fit_is_prepared_on_disk(load, monkeypatch, tmp_path):
    monkeypatch.setenv("ACTBENCH_CACHE", str(tmp_path))
    expected = load("tfds:actbench_toy")
    monkeypatch.setenv("ACTBENCH_CACHE", str(tmp_path / "small machine"))
    monkeypatch.setattr(memory, "host_bytes", lambda: 2048)
    assert_same(load("tfds:actbench_toy"), expected)


@pytest.mark.parametrize(
    ("source", "settings", "message"),
    [
        ("tfds:cifar10", {}, "tfds:cifar10 is not prepared.*actbench data CONFIG --prepare"),
        ("tfds:actbench_toy:2.0.0", {}, "is not prepared"),
        ("tfds:huggingface:mnist", {}, "Community data sets"),
        ("tfds:actbench_toy", {"target": "colour"}, "data.target: .* It has .*weight"),
    ],
)
def test_bad_names(load, source, settings, message):
    with pytest.raises(InputError, match=message):
        load(source, **settings)


def test_preparing_an_unknown_name_suggests_the_nearest(folder):
    with pytest.raises(InputError, match="Did you mean 'fashion_mnist'"):
        prepare_dataset(DataSettings(source="tfds:fashionmnist"), folder)
