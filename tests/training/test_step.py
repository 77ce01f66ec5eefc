"""Training, held against NumPy written from the textbook."""

import jax
import numpy as np
import pytest

from actbench.config import TrainSettings
from actbench.training.batches import BatchOrder
from actbench.training.optimizers import schedule
from actbench.training.program import Program
from tests.small import ONE_ARM

LAYERS = ("hidden/0/gate", "hidden/1/gate", "head")
STEPS, WARMUP, RATE, DECAY, CLIP = 6, 2, 0.05, 0.3, 1.5


def gradients(weights, x, y):
    inputs = [x]
    for layer in LAYERS:
        z = inputs[-1] @ weights[f"{layer}/kernel"] + weights[f"{layer}/bias"]
        inputs.append(np.tanh(z))
    p = np.exp(z) / np.exp(z).sum(axis=1, keepdims=True)
    delta, grads = (p - np.eye(3)[y]) / len(y), {}
    for layer, before in zip(LAYERS[::-1], inputs[2::-1], strict=True):
        grads[f"{layer}/kernel"], grads[f"{layer}/bias"] = before.T @ delta, delta.sum(axis=0)
        delta = delta @ weights[f"{layer}/kernel"].T * (1 - before**2)
    return -np.log(p[np.arange(len(y)), y]).mean(), grads


def by_hand(optimizer, weights, batches):
    first, second, losses, norms = dict.fromkeys(weights, 0), dict.fromkeys(weights, 0), [], []
    for t, (x, y) in enumerate(batches):
        loss, grads = gradients(weights, x, y)
        norm = np.sqrt(sum((g**2).sum() for g in grads.values()))
        losses.append(loss)
        norms.append(norm)
        share = (t + 1) / (WARMUP + 1) if t < WARMUP else (1 + np.cos(np.pi * (t - WARMUP) / (STEPS - WARMUP))) / 2
        for name, grad in grads.items():
            decay = DECAY * weights[name] * name.endswith("kernel")
            g = grad * min(1, CLIP / norm) + (optimizer != "adamw") * decay
            if optimizer == "sgd":
                update = first[name] = 0.9 * first[name] + g
            else:
                first[name], second[name] = 0.9 * first[name] + 0.1 * g, 0.999 * second[name] + 0.001 * g**2
                update = first[name] / (1 - 0.9 ** (t + 1)) / (np.sqrt(second[name] / (1 - 0.999 ** (t + 1))) + 1e-8)
            weights[name] = weights[name] - RATE * share * (update + (optimizer == "adamw") * decay)
    return weights, losses, norms


def named(program, state):
    return program.network.named(jax.tree.map(lambda array: np.array(array[0]), state.weights))


@pytest.mark.parametrize(
    ("optimizer", "stack", "large"),
    [("sgd", None, 500), ("adam", None, None), ("adamw", None, 100), ("adamw", 2, None)],
)
@pytest.mark.slow
def test_a_few_steps_agree_with_numpy(small, monkeypatch, optimizer, stack, large):
    if large:  # Some of the kernels, of 144, 576 and 72 numbers, are then trained apart from the shared vector.
        monkeypatch.setattr("actbench.training.cpu._LARGE", large)
    values = {"steps": STEPS, "warmup_steps": WARMUP, "learning_rate": RATE, "weight_decay": DECAY, "clip": CLIP}
    overrides = [f"train.{key}={value}" for key, value in values.items()]
    overrides += [f"train.optimizer={optimizer}", "train.precision=highest"]
    (arm,) = small.plan("activations=tanh", *overrides).arms
    workload, job = arm.job(arm.record.swap, seed=3)
    program, train = Program(workload, stack), workload.data.train
    rows = BatchOrder(len(train), 16, 3, True).indices(0, STEPS)
    state = program.init([job] * program.lanes)
    start = {name: array.astype(np.float64) for name, array in named(program, state).items()}
    state, _ = program.chunk(state, program.padded(np.stack([rows] * program.lanes)), 0, STEPS)

    batches = [(np.asarray(workload.data.inputs(train.x[r]), np.float64), train.y[r]) for r in rows]
    expected, losses, norms = by_hand(optimizer, start, batches)
    assert min(norms) < CLIP < max(norms)
    for name, array in named(program, state).items():
        np.testing.assert_allclose(array, expected[name], atol=3e-5)
    np.testing.assert_allclose(state.statistics.loss_sum[0], sum(losses), rtol=1e-5)
    np.testing.assert_allclose(state.statistics.max_grad_norm[0], max(norms), rtol=1e-5)


def test_decay_leaves_a_knob_without_a_gradient_alone(small):
    (small.root / "idle.py").write_text(
        "import actbench\n@actbench.activation\ndef idle(z, a=0.25):\n    return z + 0 * a"
    )
    overrides = (*ONE_ARM, "plugins=idle.py", "activations=idle(learn=True)", "seeds=1", "train.weight_decay=1")
    (record,) = small.run(*overrides).study.runs.values()
    assert list(record.curves.knobs.values()) == [(0.25,) * 4] * 2


def test_schedules():
    assert [float(schedule(TrainSettings(schedule="constant"))(step)) for step in (0, 500, 999)] == [1, 1, 1]
    cosine = schedule(TrainSettings(steps=1000, final_rate_fraction=0.1))
    assert [float(cosine(step)) for step in (0, 50, 525, 1000)] == pytest.approx([1 / 51, 1, 0.55, 0.1], rel=1e-5)


def test_step_warms_up_and_falls_to_a_tenth_at_each_milestone():
    train = TrainSettings(schedule="step", steps=10, warmup_steps=1, milestones=[0.8, 0.4], final_rate_fraction=0.5)
    np.testing.assert_allclose(schedule(train)(np.arange(10)), [0.5, 1, 1, 1, *[0.1] * 4, 0.01, 0.01], rtol=1e-6)
    for milestones, message in (([], "needs milestones"), ([40, 50], "less than 1")):
        with pytest.raises(ValueError, match=message):
            TrainSettings(schedule="step", milestones=milestones)


def test_wsd_warms_up_stays_and_falls_linearly():
    wsd = schedule(TrainSettings(schedule="wsd", steps=200, decay_fraction=0.25, final_rate_fraction=0.2))
    expected = np.interp(np.arange(200), [0, 10, 150, 200], [1 / 11, 1, 1, 0.2])
    np.testing.assert_allclose(jax.vmap(wsd)(np.arange(200)), expected, rtol=1e-5)
    assert float(schedule(TrainSettings(schedule="wsd", steps=100, warmup_steps=0))(90)) == pytest.approx(0.5)


def test_every_example_is_seen_once_per_epoch_however_the_steps_are_cut():
    whole = BatchOrder(10, 4, seed=1, shuffle=True).indices(0, 10)
    assert (np.sort(whole.reshape(4, 10)) == np.arange(10)).all()
    assert len({tuple(epoch) for epoch in whole.reshape(4, 10)}) == 4
    assert (BatchOrder(10, 4, seed=1, shuffle=True).indices(7, 3) == whole[7:]).all()
    assert (BatchOrder(10, 4, seed=2, shuffle=True).indices(0, 10) != whole).any()
    assert BatchOrder(3, 4, seed=1, shuffle=False).indices(0, 2).tolist() == [[0, 1, 2, 0], [1, 2, 0, 1]]
