import io
import zipfile
from pathlib import Path

import numpy as np
import pytest
from sklearn.preprocessing import StandardScaler

from actbench.config import DataSettings
from actbench.data import load_dataset, memory
from actbench.errors import InputError

_rng = np.random.default_rng(0)
X, Y = _rng.normal(5, 3, (60, 4)), np.arange(60) % 3
SPLIT = {"x_train": X, "y_train": Y, "x_test": _rng.normal(size=(30, 4)), "y_test": _rng.permutation(Y[:30])}


def test_scaling_is_fitted_on_training_rows(load_arrays):
    x = np.column_stack([X, np.full(60, 0.1), 1e9 + X[:, 0]])
    dataset = load_arrays({"x_train": x[:40], "y_train": Y[:40], "x_test": x[40:], "y_test": Y[40:]}, val_fraction=0)
    np.testing.assert_allclose(dataset.test.x, StandardScaler().fit(x[:40]).transform(x[40:]), atol=1e-5)
    assert dataset.test.x.dtype == np.float32


@pytest.mark.parametrize("task", ["classification", "regression"])
@pytest.mark.parametrize(
    "change", [{"y_test": SPLIT["y_test"][::-1]}, {"y_test": np.zeros(30)}, {"x_test": X[:30] * 9}]
)
def test_test_rows_do_not_reach_training(load_arrays, task, change):
    first, second = load_arrays(SPLIT, task=task), load_arrays(SPLIT | change, task=task)
    np.testing.assert_array_equal(first.training.val.x, second.training.val.x)
    np.testing.assert_array_equal(first.training.val.y, second.training.val.y)
    assert (first.training.task, first.training.fingerprint) == (second.training.task, second.training.fingerprint)
    assert first.test_fingerprint != second.test_fingerprint


def test_the_fingerprint_follows_whatever_changes_results(load_arrays):
    x, y, edited = X, Y % 2, X.copy()
    edited[:, 0] += np.arange(60) * 1e-4
    variants = [
        ({}, {}),
        ({"x": edited}, {}),
        ({"y": 1 - y}, {}),
        ({"y": 2 * y}, {"task": "regression"}),
        *(({}, {"head": head, "task": "regression"}) for head in ("identity", "softplus", "tanh")),
        *(({}, each) for each in ({"task": "binary"}, {"scale": False}, {"split_seed": 1}, {"val_fraction": 0})),
    ]
    found = {load_arrays({"x": x, "y": y} | arrays, **settings).training.fingerprint for arrays, settings in variants}
    assert len(found) == len(variants)


@pytest.mark.parametrize(
    "arrays",
    [
        {"X": np.asfortranarray(X), "Y": Y[:, None]},
        {"x_train": X.astype(">f8"), "y_train": Y.astype(float)},
        {"x": X, "y": Y + 1},
        {"x": X, "y": Y - 1},
        {"x": X, "y": np.array(["ant", "Bee", "cat"])[Y]},
        {"x": X, "y": np.array([b"a", b"b", b"c"])[Y]},
        {"x": X, "y": np.eye(3)[Y]},
    ],
)
def test_other_spellings_of_the_same_data(load_arrays, arrays):
    assert load_arrays(arrays).training.fingerprint == load_arrays({"x": X, "y": Y}).training.fingerprint


def test_a_fraction_of_zero_omits_even_a_given_split(load_arrays):
    dataset = load_arrays(SPLIT, test_fraction=0)
    assert (dataset.test, dataset.test_fingerprint, len(dataset.training.train)) == (None, None, 48)


def replaced(array, index, value):
    array = array.astype(float)
    array[index] = value
    return array


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x": replaced(X, (7, 2), np.nan), "y": Y}, r"data.npz: x\[7, 2\] is NaN"),
        ({"x": X, "y": replaced(Y, 3, np.inf)}, r"y\[3\] is infinite"),
        ({"x": X * 1e200, "y": Y}, "too large"),
        ({"x": X, "y": Y[:-1]}, "x has 60 rows and y has 59"),
        ({"x": X, "labels": Y}, "no array y; it has x, labels"),
        ({"x": X, "y": Y, "x_test": X}, "no array y_test"),
        ({"x": X, "y": Y} | SPLIT, "both forms"),
        ({"x": X.astype(str), "y": Y}, "x should hold real numbers"),
        ({"x": X[:0], "y": Y[:0]}, "none empty"),
        ({"x": X, "y": np.array(["a", "b", ""])[Y]}, r"y\[2\] is a missing label"),
        (
            {"x": X, "y": np.array([b"a", b"b", b"caf\xe9"])[Y]},
            "the labels in y are bytes that are not UTF-8",
        ),
        (SPLIT | {"x_test": X[:30, :3]}, r"x_test has shape \(30, 3\), which does not match"),
        (SPLIT | {"y_test": np.full(30, 7)}, "test split has the class '7', which no training row has"),
    ],
)
def test_bad_arrays_are_named(load_arrays, arrays, message):
    with pytest.raises(InputError, match=message):
        load_arrays(arrays)


class LeavesAMark:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_objects_are_never_unpickled(load_arrays, tmp_path):
    with pytest.raises(InputError, match="y holds pickled Python objects"):
        load_arrays({"x": X, "y": np.array([LeavesAMark(tmp_path / "mark")] * 60)})
    assert not (tmp_path / "mark").exists()


def test_a_truncated_file_is_refused(load_file):
    np.savez(buffer := io.BytesIO(), x=X, y=Y)
    with pytest.raises(InputError, match=r"not a readable \.npz"):
        load_file("cut.npz", buffer.getvalue()[:900])


def test_arrays_too_large_for_memory_and_disk_are_refused_by_their_headers(tmp_path, load, monkeypatch):
    monkeypatch.setattr(memory, "host_bytes", lambda: 2**30)
    with zipfile.ZipFile(tmp_path / "huge.npz", "w") as archive:
        for name in ("x.npy", "y.npy"):
            with archive.open(name, "w") as stream:
                np.lib.format.write_array_header_1_0(
                    stream, {"descr": "<f4", "fortran_order": False, "shape": (2**38,)}
                )
    with pytest.raises(InputError, match=r"preparing it on disk needs 6\.0 TiB"):
        load("huge.npz")


def test_data_over_half_of_an_accelerator_is_streamed(tmp_path):
    np.savez(tmp_path / "a.npz", x=X, y=Y)
    twice = 2 * 4 * (X.size + Y.size)
    on_cpu, resident, streamed = (
        load_dataset(DataSettings(source="a.npz"), tmp_path, accelerator_bytes=limit).training
        for limit in (None, twice, twice - 1)
    )
    assert (on_cpu.streamed, resident.streamed, streamed.streamed) == (False, False, True)
    assert streamed.fingerprint == resident.fingerprint


def test_warnings(load_arrays):
    assert load_arrays(SPLIT).warnings == ()
    leaked = SPLIT | {"x_test": np.concatenate([X[:5], SPLIT["x_test"][5:]]), "y_test": Y[:30]}
    assert "5 of the 30 test rows repeat a train row" in load_arrays(leaked, val_fraction=0).warnings[0]
    assert load_arrays({"x": np.column_stack([X, np.arange(60), 7 * Y]), "y": Y}).warnings == (
        "Input column 4 looks like an identifier.",
        "Input column 5 looks like a copy of the target, and data.keep keeps it as an input.",
    )
    assert "not used: x_valid" in load_arrays(SPLIT | {"x_valid": X}).warnings[0]
