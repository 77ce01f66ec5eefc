"""This module loads the small data sets that need no download."""

import functools
import importlib.metadata
import random

import numpy as np

from actbench.data.cache import cached
from actbench.data.dataset import Dataset
from actbench.data.examples import Examples, assemble
from actbench.data.request import Request


def mnist1d(request: Request) -> Dataset:
    """Load MNIST-1D (Greydanus and Kobak) as its authors scale it: 4,000 examples to split, and 1,000 to test on."""
    arrays = cached(f"mnist1d-{importlib.metadata.version('mnist1d')}", _generate_mnist1d)
    given = {"train": Examples(arrays["x"], arrays["y"]), "test": Examples(arrays["x_test"], arrays["y_test"])}
    return assemble(given, request.settings.model_copy(update={"scale": False}), "classification")


def _generate_mnist1d() -> dict[str, np.ndarray]:
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        from unittest import mock

        from mnist1d.data import get_dataset_args, make_dataset

        with mock.patch.object(importlib.import_module("mnist1d.transform"), "interpolate", _resampled):
            made = make_dataset(get_dataset_args())  # This seeds both global generators.
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
    return {name: made[name] for name in ("x", "y", "x_test", "y_test")}


def _resampled(signal: np.ndarray, length: int) -> np.ndarray:
    """Stand in for the authors' `interpolate`. It gives the same bits without SciPy's slow set-up."""
    return np.interp(_unit_grid(length), _unit_grid(len(signal)), signal)


@functools.cache
def _unit_grid(points: int) -> np.ndarray:
    return np.linspace(0, 1, points)


def digits(request: Request) -> Dataset:
    """Load 1,797 handwritten digits of 8 by 8 pixels (Alpaydin and Kaynak) from scikit-learn."""
    from sklearn.datasets import load_digits

    bunch = load_digits()
    pixels = (bunch.images[..., None] / 16).astype(np.float32)
    return assemble({"train": Examples(pixels, bunch.target)}, request.settings, "classification")


def diabetes(request: Request) -> Dataset:
    """Load the progression of diabetes in 442 patients (Efron, Hastie, Johnstone and Tibshirani) from scikit-learn."""
    from sklearn.datasets import load_diabetes

    x, y = load_diabetes(return_X_y=True, scaled=False)  # scikit-learn's own scaling is fitted on every row.
    return assemble({"train": Examples(x, y, "diabetes, row {}".format)}, request.settings, "regression")
