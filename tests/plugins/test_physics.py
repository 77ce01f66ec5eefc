"""The physics-informed example, against the equation's known solution."""

from pathlib import Path

import numpy as np
import pytest

import actbench

CONFIG = Path(__file__).parents[2] / "configs" / "physics.py"


@pytest.mark.slow
@pytest.mark.usefixtures("own")
def test_a_smooth_activation_solves_the_equation_and_relu_fails_with_a_warning(tmp_path):
    small = ("activations=tanh,relu", "seeds=100", "tune.learning_rates=", "profile.enabled=false")
    results = actbench.run(CONFIG, tmp_path / "physics", overrides=small)
    x = np.linspace(-1, 1, 37, dtype=np.float32)[:, None]
    errors = {
        run.activation: np.abs(results.model(run.id)(x) - np.sin(np.pi * x)).max() for run in results.runs.itertuples()
    }
    assert errors["tanh"] < 0.01
    assert errors["relu"] > 0.5
    assert any("relu is piecewise linear: its second derivative is 0" in warning for warning in results.warnings)
