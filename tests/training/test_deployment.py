"""Sites' outputs and rounded losses against NumPy, SciPy and the casts of ml_dtypes."""

import jax
import ml_dtypes
import numpy as np
import pytest
from scipy import special, stats

import actbench
from actbench.training.outputs import FP8, INT8, rounded
from actbench.training.probes import Prober
from tests.models.conftest import plugin  # noqa: F401
from tests.small import ONE_ARM, arrays
from tests.training.test_probes import Subject

pytestmark = pytest.mark.usefixtures("quick_compilation")


def as_int8(values, largest):
    return np.rint(np.clip(values / (largest / 127), -127, 127)).astype(np.int8) * (largest / 127)


def as_fp8(values, largest):
    return np.clip(values / (largest / 448), -448, 448).astype(ml_dtypes.float8_e4m3fn).astype(float) * (largest / 448)


def forward(w, x, y, rounding=None, largest=()):
    """The loss and the hidden activations of a ReLU or ReGLU network of two layers."""
    hidden = []
    for layer in range(2):
        gate, value = (f"hidden/{layer}/{name}" for name in ("gate", "value"))
        h = (x @ w[f"{gate}/kernel"] + w[f"{gate}/bias"]).clip(0)
        hidden.append(h * (x @ w[f"{value}/kernel"] + w[f"{value}/bias"]) if f"{value}/bias" in w else h)
        x = rounding(hidden[-1], largest[layer]) if rounding else hidden[-1]
    return -special.log_softmax(x @ w["head/kernel"] + w["head/bias"], axis=1)[np.arange(len(y)), y].mean(), hidden


def hold(found, w, val):
    x = val.x.astype(float)
    loss, hidden = forward(w, x, val.y)
    largest = [np.abs(h).max() for h in hidden]
    for site, h, size in zip(found.sites, hidden, largest, strict=True):
        true = (h == 0).mean(), size, stats.kurtosis(h, axis=None, fisher=False)
        assert (site.sparsity, site.largest, site.kurtosis) == pytest.approx(true, rel=1e-4)
    assert (found.n, found.loss) == (len(x), pytest.approx(loss, rel=1e-5))
    for got, rounding in ((found.int8_loss, as_int8), (found.fp8_loss, as_fp8)):
        assert got - found.loss == pytest.approx(forward(w, x, val.y, rounding, largest)[0] - loss, rel=0.02)


def measure(subject, *lanes):
    weights = jax.tree.map(lambda *a: np.stack(a), *map(subject.network.from_named, lanes))
    return Prober(subject.program).deployment(weights)


def test_rounding_is_the_cast_at_every_number_every_tie_and_beyond_the_range():
    numbers = np.unique(np.arange(127, dtype=np.uint8).view(ml_dtypes.float8_e4m3fn).astype(np.float32))
    spread = np.exp(np.random.default_rng(0).uniform(-12, 7, 5000))
    sizes = np.concatenate([numbers, (numbers[1:] + numbers[:-1]) / 2, np.arange(0, 130, 0.5), spread])
    values = np.concatenate([sizes, -sizes]).astype(np.float32)
    for format, cast in ((INT8, as_int8), (FP8, as_fp8)):
        for scale in np.float32([1, 2**-20]):
            largest = format.largest * scale
            np.testing.assert_array_equal(
                jax.jit(rounded)(values * scale, largest, format), cast(values * scale, largest)
            )


@pytest.mark.parametrize(("activation", "work_bytes"), [("relu", 2**27), ("reglu", 1)])
def test_each_lane_agrees_with_numpy_in_one_batch_or_many(small, monkeypatch, activation, work_bytes):
    for limit in ("_USUAL_WORK_BYTES", "_MOST_WORK_BYTES"):
        monkeypatch.setattr(f"actbench.training.probes.{limit}", work_bytes)
    subject = Subject(small, f"activations={activation}", "models=mlp(width=24, depth=2, dropout=0.5)", stack=3)
    plain, outlying, broken = lanes = [subject.draw() for _ in range(3)]
    outlying["hidden/0/gate/kernel"][:, 0] *= 50
    broken["hidden/1/gate/bias"][0] = np.nan
    found = measure(subject, *lanes)
    for lane, w in enumerate((plain, outlying)):
        hold(found[lane], w, subject.program.workload.data.val)
    assert found[2] is None


def test_the_kurtosis_survives_a_large_mean_and_extreme_scales_and_a_silent_site_has_none(small):
    subject = Subject(small, "activations=relu", stack=4)
    offset, tiny, huge, silent = lanes = [subject.draw() for _ in range(4)]
    offset["hidden/0/gate/bias"] += 1000
    for w, factor in ((tiny, 1e-15), (huge, 1e15), (silent, 0)):
        w["hidden/0/gate/kernel"] *= factor
        w["hidden/0/gate/bias"] *= factor
    *varied, constant = measure(subject, *lanes)
    val = subject.program.workload.data.val
    for found, w in zip(varied, lanes, strict=False):
        first = forward(w, val.x.astype(float), val.y)[1][0]
        assert found.sites[0].kurtosis == pytest.approx(stats.kurtosis(first, axis=None, fisher=False), rel=1e-3)
    assert (constant.sites[0].sparsity, constant.sites[0].largest, constant.sites[0].kurtosis) == (1, 0, None)
    assert np.isfinite([constant.int8_loss, constant.fp8_loss]).all()


@pytest.mark.parametrize(("model", "sites"), [("flagged", 1), ("linen_sequential", 2), ("scanned", 0)])
def test_users_models(small, plugin, model, sites):  # noqa: F811
    subject = Subject(small, "activations=tanh", f"plugins={plugin}", f"models={model}")
    (found,) = measure(subject, subject.draw())
    assert (len(found.sites), found.unseen_sites) == (sites, not sites)
    assert (found.int8_loss != found.loss != found.fp8_loss) if sites else (found.int8_loss is found.fp8_loss is None)


JITTED = """
import actbench
from flax import nnx

apply = nnx.jit(lambda layer, x: layer(x))

class Net(nnx.Module):
    def __init__(self, act, n_in, n_out):
        self.seen, self.unseen, self.head = act.dense(n_in, 8), act.dense(8, 8), act.linear(8, n_out)

    def __call__(self, x):
        return self.head(apply(self.unseen, self.seen(x)))

@actbench.model
def partly_jitted(act, in_shape, out_dim, rngs):
    return Net(act, in_shape[0], out_dim)
"""


def test_a_site_in_a_trace_that_jax_has_kept_is_known_to_be_unseen(small):
    (file := small.root / "jitted.py").write_text(JITTED)
    subject = Subject(small, "activations=tanh", f"plugins={file}", "models=partly_jitted")
    for _ in range(2):
        (found,) = measure(subject, subject.draw())
        assert ([site.site for site in found.sites], found.unseen_sites, found.int8_loss) == (["seen"], True, None)


def test_a_text_is_measured_on_whole_windows(small):
    letters = np.random.default_rng(0).choice(list("abcdefgh"), 3000)
    (small.root / "text.txt").write_text("".join(letters))
    model = "models=llama(width=16, depth=1, heads=2, context=16)"
    subject = Subject(
        small, "data.source=text.txt", "data.tokenizer=None", model, "activations=drelu", "train.remat=true"
    )
    (found,), val = measure(subject, w := subject.draw()), subject.program.workload.data.val
    assert (val.y[-1] < 0).any()
    logits = jax.jit(subject.network.apply)(subject.network.from_named(w), val.x[:-1])[0]
    losses = -np.take_along_axis(special.log_softmax(np.array(logits, float), axis=-1), val.y[:-1, :, None], axis=-1)
    assert (found.n, found.loss) == (losses.size, pytest.approx(losses.mean(), rel=1e-5))
    assert found.sites[0].sparsity == pytest.approx(0.75, abs=0.1)
    assert found.int8_loss != found.loss != found.fp8_loss


def test_a_study_measures_the_selected_weights(small):
    small.write_data(y_val=arrays()["y_val"][::-1])  # Training then only makes the validation loss worse.
    results = small.run(*ONE_ARM, "probes.enabled=true", "train.select_metric=loss")
    val = Subject(small, *ONE_ARM).program.workload.data.val
    for run in results.study.runs.values():
        assert run.selected_step < 40
        assert run.probes.deployment.loss == pytest.approx(run.val.metrics["loss"], rel=1e-5)
        hold(run.probes.deployment, dict(np.load(small.out / "runs" / run.id / "weights.npz")), val)
    assert list(actbench.load(small.out).sites.site) == ["hidden/0", "hidden/1"]
