"""Arrays that do not fit in memory are prepared on disk, and give the same data."""

import numpy as np
import pytest

from actbench.data import memory
from actbench.errors import InputError


def assert_same(found, expected):
    for key in ("test_fingerprint", "warnings", "classes", "origins"):
        assert getattr(found, key) == getattr(expected, key)
    assert type(found.training) is type(expected.training)
    for key in ("task", "fingerprint", "mean", "deviation"):
        assert getattr(found.training, key, None) == getattr(expected.training, key, None)
    for name, split in expected.splits.items():
        assert isinstance(found.splits[name].x.base, np.memmap)
        np.testing.assert_array_equal(found.splits[name].x, split.x, strict=True)
        np.testing.assert_array_equal(found.splits[name].y, split.y, strict=True)


def examples(kind):
    rng = np.random.default_rng(0)
    pixels, labels = rng.integers(256, size=(60, 8, 8, 3), dtype=np.uint8), np.arange(60) % 3
    return {
        "images": {"x": pixels, "y": np.array(["cat", "dog", "eel"])[labels]},
        "own splits": {"x_train": pixels[:40], "y_train": labels[:40], "x_test": pixels[40:], "y_test": labels[40:]},
        "channels first": {"x": np.moveaxis(pixels, 3, 1) / 255, "y": rng.normal(size=(60, 2))},
        "fortran": {"x": np.asfortranarray(pixels), "y": labels},
    }[kind]


@pytest.mark.parametrize("kind", ["images", "own splits", "channels first", "fortran"])
def test_an_npz_gives_the_same_data_from_disk_and_is_read_once(tmp_path, load, monkeypatch, kind):
    np.savez_compressed(tmp_path / "a.npz", **examples(kind))
    expected = load("a.npz")
    monkeypatch.setattr(memory, "host_bytes", lambda: 100)
    monkeypatch.setenv("ACTBENCH_CACHE", str(tmp_path / "cache"))
    assert_same(load("a.npz"), expected)
    kept = sum(path.stat().st_size for path in (tmp_path / "cache").rglob("[xy]_*"))
    assert kept == sum(split.nbytes for split in expected.splits.values())
    assert not list((tmp_path / "cache").rglob("*.work"))
    monkeypatch.delattr("actbench.data.arrays._read_npz")
    assert_same(load("a.npz"), expected)


def test_a_refusal_on_disk_leaves_nothing_behind(tmp_path, load_arrays, monkeypatch):
    monkeypatch.setattr(memory, "host_bytes", lambda: 100)
    monkeypatch.setenv("ACTBENCH_CACHE", str(tmp_path / "cache"))
    arrays = examples("channels first")
    arrays["x"][7, 1, 2, 3] = np.nan
    with pytest.raises(InputError, match=r"x\[7, 1, 2, 3\] is NaN"):
        load_arrays(arrays)
    assert [path.suffix for path in (tmp_path / "cache" / "data").iterdir()] in ([], [".lock"])
