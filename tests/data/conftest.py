import numpy as np
import pytest

from actbench.config import DataSettings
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
def rng():
    return np.random.default_rng(0)
