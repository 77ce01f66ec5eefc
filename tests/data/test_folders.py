"""Folders of pictures by class, folders of IDX files, and the scaling and cropping of pixels."""

import gzip
import shutil
import struct

import jax
import numpy as np
import pytest
from PIL import Image

from actbench.data import picture_folders
from actbench.errors import InputError

WHOLE = {"val_fraction": 0, "test_fraction": 0}


@pytest.fixture
def save(tmp_path, rng):
    """Writes a picture below the folder `d`, by default a random one of 8 by 6 pixels, and returns its pixels."""

    def save(name, pixels=None, **options):
        pixels = rng.integers(256, size=(6, 8, 3), dtype=np.uint8) if pixels is None else pixels
        (path := tmp_path / "d" / name).parent.mkdir(parents=True, exist_ok=True)
        (pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)).save(path, **options)
        return pixels

    return save


def fill(save, folder="", classes=("cat", "dog"), count=4):
    return [save(f"{folder}{label}/{number}.png") for label in classes for number in range(count)]


def test_each_subfolder_is_a_class_and_litter_changes_nothing(tmp_path, save, load):
    pictures = fill(save, classes=("Cat", "dog", "train"))
    clean = load("d", **WHOLE)
    assert (clean.classes, clean.warnings) == (("Cat", "dog", "train"), ())
    np.testing.assert_array_equal(clean.training.train.x, pictures)
    assert clean.training.train.y.tolist() == [0] * 4 + [1] * 4 + [2] * 4
    save(".ipynb_checkpoints/0.png"), save("__MACOSX/dog/0.png"), save("cover.png")
    for name in ("dog/._0.png", "dog/Thumbs.db", ".DS_Store", "README.txt", "dog/notes.txt"):
        (tmp_path / "d" / name).write_text("litter")
    (tmp_path / "d/empty").mkdir()
    (tmp_path / "d/dog/loop").symlink_to(tmp_path / "d/dog")
    untidy = load("d", **WHOLE)
    assert untidy.training.fingerprint == clean.training.fingerprint
    assert "are no class: empty." in untidy.warnings[0]
    assert "2. They are dog/notes.txt, cover.png." in untidy.warnings[1]


@pytest.mark.parametrize("names", [("train/", "val/", "test/"), ("x/seg_train/seg_train/", "x/Valid/", "x/TestSet/")])
def test_splits_above_the_classes_are_kept_and_copies_are_not_scored(save, load, today, names):
    train, val, test = (fill(save, name) for name in names)
    save(f"{names[2]}cat/copy.bmp", train[0])
    dataset = load("d", **today)
    for split, pictures in zip(dataset.splits.values(), (train, val, test), strict=True):
        np.testing.assert_array_equal(split.x, pictures)
    assert "1 of the test rows repeat another split's" in dataset.split_note


def test_test_pictures_without_labels_are_not_used(save, load):
    fill(save, "train/", count=10), save("test/images/0.png")
    dataset = load("d")
    assert [len(split) for split in dataset.splits.values()] == [12, 4, 4]
    assert "are not used: test." in dataset.warnings[0]


def test_every_mode_and_orientation_gives_the_colours_that_a_viewer_shows(save, load):
    colours = save("a/0.png")
    grey, exif = colours[..., 0], Image.Exif()
    exif[0x0112] = 6  # A viewer turns it a quarter clockwise.
    save("a/1.png", np.rot90(colours).copy(), exif=exif)
    save("a/deep/2.TIF", Image.fromarray(colours).convert("CMYK"))
    save("a/3.png", Image.fromarray(colours).quantize(256))
    save("b/0.png", grey), save("b/1.png", grey.astype(np.uint16) * 257), save("b/2.tif", grey.astype(np.uint16) * 257)
    save("b/3.png", np.dstack([colours, np.zeros_like(grey)]))
    expected = [colours] * 4 + [np.dstack([grey] * 3)] * 3 + [np.full_like(colours, 255)]
    np.testing.assert_array_equal(load("d", **WHOLE).training.train.x, expected)


def test_grey_pictures_get_one_channel(save, load, rng):
    pictures = [save(f"{label}/0.png", rng.integers(256, size=(5, 5), dtype=np.uint8)) for label in "ab"]
    np.testing.assert_array_equal(load("d", **WHOLE).training.train.x, np.array(pictures)[..., None])


def test_mixed_sizes_are_scaled_and_cropped_about_the_centre(save, load):
    for number, (height, width) in enumerate([(100, 300), (400, 120), (90, 90), (700, 600)]):
        pixels = np.zeros((height, width, 3), np.uint8)
        reach = min(height, width) * 3 // 5
        pixels[
            max(0, height // 2 - reach) : height // 2 + reach, max(0, width // 2 - reach) : width // 2 + reach, 0
        ] = 200
        save(f"{'ab'[number % 2]}/{number}.png", pixels)
    dataset = load("d", **WHOLE)
    np.testing.assert_array_equal(dataset.training.train.x, np.broadcast_to([200, 0, 0], (4, 64, 64, 3)))
    assert dataset.warnings[0].startswith("4 of the 4 pictures were scaled and cropped about their centre to 64 × 64")
    assert load("d", image_size=20, **WHOLE).training.in_shape == (20, 20, 3)


def test_broken_pictures_are_all_counted_and_a_repair_is_seen(tmp_path, save, load):
    fill(save), load("d")
    (cut := tmp_path / "d/cat/1.png").write_bytes(cut.read_bytes()[:90])
    (tmp_path / "d/dog/0.png").write_text("<html>Not found</html>")
    with pytest.raises(InputError, match=r"2 of the 8 pictures cannot be read: cat/1.png \(.*dog/0.png \(it is no pic"):
        load("d")
    repaired = save("cat/1.png"), save("dog/0.png")
    np.testing.assert_array_equal(load("d", **WHOLE).training.train.x[[1, 4]], repaired)


@pytest.mark.parametrize(
    ("folders", "message"),
    [
        (["train", "test"], "pictures in splits, but no folders of classes"),
        (["val/a", "val/b", "test/a", "test/b"], "no train folder"),
        (["train/a", "train/b", "val/a", "val/b", "valid/a"], "both val and valid name the val split"),
        (["train/a", "train/b", "test/a", "test/c"], "the test split has the class 'c'"),
    ],
)
def test_other_layouts_are_refused(save, load, folders, message):
    fill(save, classes=folders)
    with pytest.raises(InputError, match=message):
        load("d")


def test_the_number_of_pictures_is_limited(save, load, monkeypatch):
    monkeypatch.setattr(picture_folders, "MOST_PICTURES", 7)
    fill(save)
    with pytest.raises(InputError, match="over 7 pictures, which is the limit"):
        load("d")


def idx(array):
    return bytes([0, 0, 8, array.ndim]) + struct.pack(f">{array.ndim}I", *array.shape) + array.tobytes()


@pytest.fixture
def mnist(tmp_path, rng):
    """Writes the four files of a tiny MNIST into the folder `m`, and returns their arrays."""
    (tmp_path / "m").mkdir()
    arrays = {}
    for split, count in (("train", 12), ("t10k", 6)):
        arrays[f"{split}-images-idx3-ubyte"] = rng.integers(256, size=(count, 4, 5), dtype=np.uint8)
        arrays[f"{split}-labels-idx1-ubyte"] = np.arange(count, dtype=np.uint8) % 3
    for name, array in arrays.items():
        (tmp_path / "m" / f"{name}.gz").write_bytes(gzip.compress(idx(array)))
    return arrays


def test_idx_files_are_read_packed_or_not_and_where_torchvision_keeps_them(tmp_path, mnist, load):
    dataset = load("m", val_fraction=0)
    found = [array for split in dataset.splits.values() for array in (split.x[..., 0], split.y)]
    jax.tree.map(np.testing.assert_array_equal, found, list(mnist.values()))
    shutil.copytree(tmp_path / "m", tmp_path / "MNIST/raw")
    for name, array in mnist.items():
        (tmp_path / "MNIST/raw" / name.replace("-idx", ".idx")).write_bytes(idx(array))
    assert load("MNIST", val_fraction=0).training.fingerprint == dataset.training.fingerprint


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda whole: whole[:-1], "promises 6 bytes, and fewer follow"),
        (lambda whole: gzip.compress(whole)[:-12], "is damaged"),
        (lambda whole: b"<html>Not found</html>", "is no IDX file"),
        (lambda whole: idx(np.zeros(5, np.uint8)), "6 test images and 5 labels"),
        (None, "lacks the test labels"),
    ],
)
def test_a_damaged_idx_file_is_named(tmp_path, mnist, load, change, message):
    path = tmp_path / "m/t10k-labels-idx1-ubyte.gz"
    path.write_bytes(change(idx(mnist[path.stem]))) if change else path.unlink()
    with pytest.raises(InputError, match=message):
        load("m")


def test_pixels_are_scaled_by_the_given_numbers_and_padded_with_black(save, load, load_arrays):
    fill(save)
    data = load("d", pixel_mean="0.5", pixel_std=[0.5, 0.25, 0.5], **WHOLE).training
    np.testing.assert_allclose(data.inputs(data.train.x), (data.train.x / 255 - 0.5) / [0.5, 0.25, 0.5], atol=1e-6)
    white, key = np.full((20, 6, 8, 3), 255, np.uint8), jax.random.key(0)
    black, usual = (np.asarray(data.inputs(white, [name], key))[..., 0] for name in ("crop_black", "crop"))
    assert np.unique(usual).tolist() == [0, 1]
    np.testing.assert_array_equal(black, np.where(usual == 0, -1, 1))
    with pytest.raises(InputError, match="pixel_mean has 2 numbers"):
        load("d", pixel_mean=[0.5, 0.5])
    with pytest.raises(InputError, match="scale images in uint8"):
        load_arrays({"x": data.train.x / 255, "y": data.train.y}, pixel_mean=0.5)
