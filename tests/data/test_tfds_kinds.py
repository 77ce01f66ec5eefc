"""Stand-ins for TFDS data sets with unusual images and splits, and for a system without ArrayRecord."""

import io
import socket
import struct
import sys
from pathlib import Path

import numpy as np
import pytest
import tensorflow_datasets as tfds
from PIL import Image

from actbench.config import DataSettings
from actbench.data import load_dataset, memory, prepare_dataset
from actbench.errors import InputError
from tests.data.untidy import png16

_rng = np.random.default_rng(0)
PALETTE = _rng.integers(0, 256, (16, 3), dtype=np.uint8)
INDICES = _rng.integers(0, 16, (400, 5, 5), dtype=np.uint8)
COLOURS = PALETTE[INDICES]


def saved(image, format="PNG"):
    image.save(buffer := io.BytesIO(), format)
    return buffer.getvalue()


def with_palette(row):
    image = Image.fromarray(INDICES[row])
    image.putpalette(PALETTE.tobytes())
    return saved(image)


IMAGES = {
    "rgb": (lambda row: saved(Image.fromarray(COLOURS[row])), COLOURS),
    "palette": (with_palette, COLOURS),
    "bits": (lambda row: saved(Image.fromarray(INDICES[row] > 7)), 255 * (INDICES[..., None] > 7)),
    "deep": (lambda row: png16(INDICES[row, ..., None] * np.uint16(4096) + 7)[1], 16 * INDICES[..., None]),
}
USUAL = {"train": range(20), "test": range(20, 26)}
SPLITS = dict.fromkeys(IMAGES, USUAL) | {
    "val": USUAL | {"val": range(26, 34)},
    "unlabelled": USUAL | {"unlabelled": range(26, 400)},
}
OLD_FINGERPRINTS = {
    "rgb": "aecfa66cdeb0eb8d",
    "palette": "36b775441b17e5ca",
    "bits": "f7f46e4b8e36e21d",
    "deep": "693d18f294dd7e11",
    "val": "aecfa66cdeb0eb8d",
    "unlabelled": "aecfa66cdeb0eb8d",
}
"""These were computed with release 0.1.0."""


class ActbenchKinds(tfds.core.GeneratorBasedBuilder):
    VERSION = tfds.core.Version("1.0.0")
    BUILDER_CONFIGS = tuple(tfds.core.BuilderConfig(name=name) for name in SPLITS)

    def _info(self):
        shape = IMAGES.get(self.builder_config.name, IMAGES["rgb"])[1].shape[1:]
        features = {"image": tfds.features.Image(shape=shape), "label": tfds.features.ClassLabel(num_classes=2)}
        return self.dataset_info_from_configs(features=tfds.features.FeaturesDict(features))

    def _split_generators(self, dl_manager):
        return {name: self._generate_examples(rows) for name, rows in SPLITS[self.builder_config.name].items()}

    def _generate_examples(self, rows):
        encode = IMAGES.get(self.builder_config.name, IMAGES["rgb"])[0]
        for row in rows:
            yield row, {"image": encode(row), "label": row % 2}


@pytest.fixture
def prepared(tmp_path, monkeypatch):
    def refuse(*args):
        raise AssertionError("TFDS tried to reach the network")

    monkeypatch.setattr(socket.socket, "connect", refuse)
    monkeypatch.setattr(socket, "getaddrinfo", refuse)
    monkeypatch.setattr(tfds.core.features.image_feature, "cv2", None)

    def prepared(name):
        settings = DataSettings(source=f"tfds:actbench_kinds/{name}", tfds_dir=".")
        prepare_dataset(settings, tmp_path)
        return load_dataset(settings, tmp_path)

    return prepared


def images(array):
    return sorted(image.tolist() for image in array)


@pytest.mark.parametrize("name", IMAGES)
def test_images_are_decoded_to_their_colours(prepared, name):
    x = prepared(name).test.x
    assert (x.dtype, images(x)) == (np.uint8, images(IMAGES[name][1][20:26]))


def test_a_split_named_val_is_used(prepared):
    data = prepared("val").training
    assert (images(data.train.x), images(data.val.x)) == (images(COLOURS[:20]), images(COLOURS[26:34]))


def test_an_unread_split_is_named_and_not_counted_against_memory(prepared, monkeypatch):
    monkeypatch.setattr(memory, "host_bytes", lambda: 3 * 26 * (75 + 8))
    monkeypatch.delattr("actbench.data.cache.cached_folder")
    assert prepared("unlabelled").warnings == (
        "tfds:actbench_kinds/unlabelled: these splits are not used: unlabelled.",
    )


@pytest.mark.parametrize("name", SPLITS)
def test_only_what_was_once_misread_has_another_fingerprint_than_it_had(prepared, name):
    decoded = prepared(name).training.fingerprint
    assert prepared(name).training.fingerprint == decoded  # This one comes from the cache.
    assert (decoded == OLD_FINGERPRINTS[name]) == (name in ("rgb", "unlabelled"))


def test_without_array_record_the_data_is_prepared_as_tfrecord(prepared, monkeypatch, tmp_path):
    def write_as_tensorflow_would(path, examples):
        Path(path).write_bytes(
            b"".join(struct.pack("<QI", len(record), 0) + record + bytes(4) for _, record in examples)
        )

    for name in ["array_record", *(name for name in sys.modules if name.startswith("array_record."))]:
        monkeypatch.setitem(sys.modules, name, None)
    monkeypatch.setattr(tfds.core.file_adapters.TfRecordFileAdapter, "write_examples", write_as_tensorflow_would)
    assert images(prepared("palette").test.x) == images(COLOURS[20:26])
    assert len(list(tmp_path.rglob("*.tfrecord-*"))) == 2


@pytest.mark.parametrize(
    ("module", "message"), [("tensorflow", "pip install tensorflow"), ("apache_beam", "not installed.*apache_beam'$")]
)
def test_the_package_that_preparing_lacks_is_named(prepared, monkeypatch, module, message):
    def lack(*args):
        raise ModuleNotFoundError(f"No module named {module!r}")

    monkeypatch.setattr(ActbenchKinds, "_split_generators", lack)
    with pytest.raises(InputError, match=message):
        prepared("rgb")
