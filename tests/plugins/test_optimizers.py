"""Built-in and users' optimisers, against a few lines of plain Optax on the same tree."""

import jax
import numpy as np
import optax
import pytest

from actbench.config import ExecutionSettings
from actbench.training.batches import BatchOrder
from actbench.training.loop import Pack
from actbench.training.program import Program
from tests.small import ONE_ARM
from tests.training.stopping import trained

STEPS, RATE, DECAY = 8, 0.02, 0.3
SCHEDULE = optax.warmup_cosine_decay_schedule(RATE / 3, RATE, 2, STEPS)


def matrices(params):
    return jax.tree.map(lambda array: array.ndim == 2, params)


def muon_by_parts(params):
    def label(path, array):
        return "muon" if array.ndim == 2 and path[0].key == "hidden" else "adamw"

    muon = optax.contrib.muon(SCHEDULE, weight_decay=DECAY, consistent_rms=0.2)
    adamw = optax.adamw(SCHEDULE, weight_decay=DECAY, mask=matrices, nesterov=True)
    return optax.partition({"muon": muon, "adamw": adamw}, jax.tree.map_with_path(label, params))


PLAIN = {
    "adamw": lambda _: optax.adamw(SCHEDULE, weight_decay=DECAY, mask=matrices),
    "sgd": lambda _: optax.chain(optax.add_decayed_weights(DECAY, matrices), optax.sgd(SCHEDULE, 0.9)),
    "muon": muon_by_parts,
    "lamb": lambda _: optax.lamb(SCHEDULE, weight_decay=DECAY),
}


def plain_loss(params, x, y):
    for layer in params["hidden"].values():
        x = jax.numpy.tanh(x @ layer["gate"]["kernel"] + layer["gate"]["bias"])
    logits = x @ params["head"]["kernel"] + params["head"]["bias"]
    return optax.softmax_cross_entropy_with_integer_labels(logits, y).mean()


def pack_of(study, *overrides, stack=None, **execution):
    (arm,) = study.plan(*ONE_ARM, *overrides).arms
    workloads, jobs = zip(*(arm.job(arm.record.swap, seed) for seed in range(stack or 1)), strict=True)
    return Pack(Program(workloads[0], stack, execution=ExecutionSettings(**execution)), jobs)


@pytest.mark.parametrize(
    ("name", "stack", "optimized"),
    [*((name, None, True) for name in PLAIN), ("adamw", None, False), ("muon", 2, True), ("lamb", 2, False)],
)
@pytest.mark.slow
def test_every_step_is_that_of_plain_optax(own, name, stack, optimized):
    values = {"steps": STEPS, "warmup_steps": 2, "learning_rate": RATE, "weight_decay": DECAY, "clip": 1.0}
    overrides = [
        f"train.{key}={value}" for key, value in (values | {"optimizer": name, "precision": "highest"}).items()
    ]
    pack = pack_of(own, "activations=tanh", *overrides, stack=stack, cpu_optimizations=optimized)
    program, data = pack.program, pack.program.workload.data.train
    state = program.init(pack.jobs)
    params = jax.tree.map(lambda array: np.array(array[0]), state.params)
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), PLAIN[name](params))
    opt_state = optimizer.init(params)

    @jax.jit
    def plain_step(params, opt_state, x, y):
        updates, opt_state = optimizer.update(jax.grad(plain_loss)(params, x, y), opt_state, params)
        return optax.apply_updates(params, updates), opt_state

    for step, rows in enumerate(BatchOrder(len(data), 16, 0, True).indices(0, STEPS)):
        state, _ = program.chunk(state, program.padded(np.tile(rows, (program.lanes, 1, 1))), step, 1)
        with jax.default_matmul_precision("highest"):
            params, opt_state = plain_step(params, opt_state, data.x[rows], data.y[rows])
        jax.tree.map(lambda ours, plain: np.testing.assert_allclose(ours[0], plain, atol=2e-5), state.params, params)


@pytest.mark.slow
@pytest.mark.parametrize("stack", [None, 2])
def test_multi_transform_sees_the_names_and_trains_the_head_alone(own, tmp_path, stack):
    pack = pack_of(own, "train.optimizer=head_only", stack=stack)
    start = pack.program.network.named(pack.program.init(pack.jobs).weights)
    run = trained(pack, tmp_path / "c")[0][0]
    assert {name for name in start if (run.weights[name] != start[name][0]).any()} == {"head/kernel", "head/bias"}
    assert run.record.final_loss < 0.9 * run.record.initial_loss


@pytest.mark.parametrize("name", ["lamb", "muon", "noisy", pytest.param("lbfgs", marks=pytest.mark.slow)])
@pytest.mark.slow
def test_it_trains_and_continues_bit_identically(own, tmp_path, name):
    pack = pack_of(own, f"train.optimizer={name}", "train.learning_rate=0.03", "train.batch_size=96")
    (whole,), _ = trained(pack, tmp_path / "whole")
    trained(pack, tmp_path / "cut", stop_at=20)
    (continued,), steps = trained(pack, tmp_path / "cut")
    assert (steps, continued.record) == ([30, 40], whole.record)
    assert whole.record.final_loss < 0.7 * whole.record.initial_loss


def test_keys_that_an_optimiser_does_not_read_are_pointed_out(own):
    def warnings(*overrides):
        return " ".join(own.plan(*ONE_ARM, *overrides).manifest.warnings)

    assert "train.beta2 has no effect on the optimiser lamb" in warnings("train.optimizer=lamb", "train.beta2=0.9")
    assert "keeps its own default, weight_decay=0.1" in warnings("train.optimizer=lion")
    assert warnings("train.optimizer=lion(weight_decay=0)") == warnings("train.optimizer=muon", "train.beta2=0.9") == ""
