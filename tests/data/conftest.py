import numpy as np
import pytest

from actbench.config import DataSettings
from actbench.config.defaults import DEFAULTS
from actbench.data import load_dataset


@pytest.fixture
def load(tmp_path):
    """Loads a source, with paths relative to the test's folder."""
    return lambda source, **settings: load_dataset(DataSettings(source=source, **settings), tmp_path)


@pytest.fixture
def load_arrays(tmp_path, load):
    def load_arrays(arrays, **settings):
        np.savez(tmp_path / "data.npz", **arrays)
        return load("data.npz", **settings)

    return load_arrays


@pytest.fixture
def load_file(tmp_path, load):
    def load_file(name, content, **settings):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return load(name, **settings)

    return load_file


@pytest.fixture
def today():
    """The keys of a new study folder that decide how rows are split, and what is refused or asked."""
    return {key: DEFAULTS["all"][f"data.{key}"] for key in ("split", "keep", "counts", "max_held_out")}


@pytest.fixture
def load_frame(load_file, today):
    """Saves a data frame as CSV, and loads it with today's defaults. The target is `y`."""
    return lambda frame, **settings: load_file("t.csv", frame.to_csv(index=False), **{"target": "y"} | today | settings)


@pytest.fixture
def rng():
    return np.random.default_rng(0)
