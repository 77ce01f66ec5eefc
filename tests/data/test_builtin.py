import random
import subprocess
import sys

import numpy as np
import pytest
from sklearn.datasets import load_diabetes

from actbench.errors import InputError


def sizes(dataset):
    return {name: len(split) for name, split in dataset.splits.items()}


def test_mnist1d_is_the_authors_and_leaves_the_global_generators_alone(load, tmp_path, monkeypatch):
    from mnist1d import data as authors

    made, make = [], authors.make_dataset
    monkeypatch.setattr(authors, "make_dataset", lambda args: made.append(make(args)) or made[-1])
    monkeypatch.setenv("ACTBENCH_CACHE", str(tmp_path))
    before = random.getstate(), np.random.get_state()
    dataset = load("mnist1d")
    np.testing.assert_equal((random.getstate(), np.random.get_state()), before)
    assert sizes(dataset) == {"train": 3200, "val": 800, "test": 1000}
    assert dataset.training.in_shape == (40,)

    whole = load("mnist1d", val_fraction=0)
    assert len(made) == 1, "the second load reads the cache"
    np.testing.assert_array_equal(whole.training.train.x, made[0]["x"].astype(np.float32))
    np.testing.assert_array_equal(whole.training.train.y, made[0]["y"])
    np.testing.assert_array_equal(whole.test.y, made[0]["y_test"])

    monkeypatch.setattr(authors, "make_dataset", lambda args: made[0])
    next(tmp_path.glob("data/*.npz")).write_bytes(b"PK\x03\x04 damaged")
    assert load("mnist1d").training.fingerprint == dataset.training.fingerprint


def test_digits_are_images(load):
    dataset = load("digits")
    assert sizes(dataset) == {"train": 1077, "val": 360, "test": 360}
    assert (dataset.training.in_shape, dataset.training.task.out_dim, dataset.warnings) == ((8, 8, 1), 10, ())


def test_diabetes_is_a_regression_in_its_own_units(load):
    task = load("diabetes", val_fraction=0, test_fraction=0).training.task
    y = load_diabetes().target
    assert (task.name, task.offset[0], task.unit[0]) == ("regression", pytest.approx(y.mean()), pytest.approx(y.std()))


def test_a_key_that_the_source_does_not_read_is_pointed_out(load):
    assert load("diabetes", ignore=["age"]).warnings == ("data.ignore has no effect on diabetes.",)


@pytest.mark.parametrize(
    ("source", "message"),
    [("mnist_1d", "Did you mean 'mnist1d'"), ("a.json", r"file types are .*\.csv"), ("a.csv", "there is no file")],
)
def test_unknown_sources(load, source, message):
    with pytest.raises(InputError, match=message):
        load(source)


def test_arrays_load_no_heavy_library(tmp_path):
    np.savez(tmp_path / "a.npz", x=np.arange(20.0), y=np.arange(20) % 2)
    script = (
        "import sys, pathlib; from actbench.config import DataSettings; from actbench.data import load_dataset\n"
        "load_dataset(DataSettings(source='a.npz'), pathlib.Path(sys.argv[1])); print(*sys.modules)"
    )
    modules = subprocess.run([sys.executable, "-c", script, tmp_path], capture_output=True, text=True, check=True)
    assert not {"tensorflow_datasets", "pandas", "pyarrow", "sklearn", "PIL", "mnist1d"} & set(modules.stdout.split())
