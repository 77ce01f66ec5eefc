"""Accumulation, remat, the piecewise loss and sharding: each gives the plain step, in less memory."""

import dataclasses
import math
import os
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from scipy import special

import actbench
from actbench.config import ExecutionSettings
from actbench.errors import InputError
from actbench.models import Network
from actbench.models.flops import flops, operations
from actbench.training import packing
from actbench.training import step as large_vocabulary
from actbench.training.cost import step_bytes
from actbench.training.program import Program
from actbench.training.step import batch_loss, value, value_and_grad
from tests.small import ONE_ARM
from tests.training.targets import H100, on

LLAMA = "llama(width=16, depth=2, heads=4, kv_heads=2, context=7, qk_norm=True"
VOCABULARY = 1100


def first_job(small, *overrides):
    arm = small.plan(*ONE_ARM, "activations=swiglu", "budget.match=none", *overrides).arms[0]
    return arm.job(arm.record.swap, 0)


def changed(workload, **train):
    return dataclasses.replace(workload, train=workload.train.model_copy(update=train))


class Step:
    """The loss, the next state and the gradient of one batch, from fixed weights."""

    def __init__(self, workload, job):
        self.workload, self.network = workload, Network(workload.model_config)
        self.weights = jax.jit(self.network.init)(jax.random.key(0), job.hyperparameters)
        sample, size = workload.data.sample, workload.train.batch_size
        self.batch = workload.data.inputs(sample.x[:size]), sample.y[:size]

    def function(self, **train):
        workload = changed(self.workload, **train)

        def loss(*arguments):
            return batch_loss(workload, self.network, *arguments)

        return lambda weights: value_and_grad(loss, workload.train.accumulate, *weights, *self.batch)

    def __call__(self, **train):
        return jax.device_get(jax.jit(self.function(**train))(self.weights))

    def jaxpr(self, **train):
        return jax.make_jaxpr(self.function(**train))(self.weights).jaxpr

    def kept_bytes(self, **train):
        """What the forward pass leaves for the backward pass."""
        workload, (params, state) = changed(self.workload, **train), self.weights

        def backward(params):
            return jax.vjp(lambda params: batch_loss(workload, self.network, params, state, *self.batch)[0], params)[1]

        return sum(array.size * array.dtype.itemsize for array in jax.tree.leaves(jax.eval_shape(backward, params)))


def assert_close(found, expected):
    for ours, theirs in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-6 + 1e-5 * np.abs(theirs).max())


def largest_array(jaxpr):
    results = (variable.aval for operation in operations(jaxpr) for variable in operation.equation.outvars)
    return max(math.prod(getattr(result, "shape", ())) for result in results)


@pytest.mark.parametrize(
    "model", ["resmlp(width=8, depth=3, norm=batch, dropout=0.2)", "scanned(width=8)", "compact", "compiled"]
)
@pytest.mark.slow
def test_remat_gives_the_plain_step_with_its_masks_and_statistics(small, plugin, model):
    step = Step(*first_job(small, f"plugins={plugin}", f"models={model}"))
    assert_close(step(remat=True), step())
    assert step.kept_bytes(remat=True) < 0.7 * step.kept_bytes()


@pytest.mark.slow
def test_remat_keeps_only_the_stream_between_a_llamas_blocks(small, text):
    def kept(depth):
        step = Step(*first_job(small, *text, f"models={LLAMA.replace('depth=2', f'depth={depth}')})"))
        return step.kept_bytes(remat=True) - 4 * step.network.size

    assert kept(3) - kept(2) == 4 * 10 * 7 * 16


@pytest.mark.slow
def test_a_large_step_changes_no_count_and_hides_no_site(small):
    overrides = (*ONE_ARM, "seeds=1", "train.steps=10", "probes.enabled=true", "models=resmlp(width=8, depth=2)")
    plain = small.run(*overrides, out="plain").study
    large = small.run(*overrides, "train.remat=true", "train.accumulate=4").study
    assert large.manifest.arms[0].flops == plain.manifest.arms[0].flops
    (ours,), (theirs,) = large.runs.values(), plain.runs.values()
    assert ours.curves.val["loss"] == pytest.approx(theirs.curves.val["loss"], rel=1e-4)
    assert ours.curves.train_loss == pytest.approx(theirs.curves.train_loss, rel=1e-4)
    assert ours.max_grad_norm == pytest.approx(theirs.max_grad_norm, rel=1e-4)
    assert [site.site for site in ours.probes.final] == [f"trunk/blocks/{index}/feed_forward/up" for index in (0, 1)]
    assert "batch size 16, as 4 micro-batches," in " ".join(actbench.load(small.out).report("md").split())


def test_each_micro_batch_has_its_own_dropout_masks(small):
    """With equal examples, equal masks would give the loss of one micro-batch."""
    step = Step(*first_job(small, "models=mlp(width=24, dropout=0.5)"))
    x, y = (np.repeat(array[:1], 16, axis=0) for array in step.batch)

    @jax.jit
    def loss(*arguments):
        return batch_loss(step.workload, step.network, *arguments)

    first, (state, _) = loss(*step.weights, x[:8], y[:8])
    second, (state, _) = loss(step.weights.params, state, x[:8], y[:8])
    assert abs(first - second) > 1e-3
    assert_close(value_and_grad(loss, 2, *step.weights, x, y)[0], ((first + second) / 2, state))
    assert_close(value(loss, 2, *step.weights, x, y), (first + second) / 2)


@pytest.mark.parametrize(
    ("model", "has_layer"),
    [
        (f"{LLAMA})", True),
        ("capped", True),
        pytest.param(f"{LLAMA}, tied=False)", True, marks=pytest.mark.slow),
        pytest.param("capped(ending=normalised)", False, marks=pytest.mark.slow),
    ],
)
@pytest.mark.slow
def test_a_large_vocabularys_loss_is_taken_in_pieces(small, text, plugin, monkeypatch, model, has_layer):
    step = Step(*first_job(small, *text, f"plugins={plugin}", f"models={model}", "train.label_smoothing=0.1"))
    found, jaxpr = step(), step.jaxpr()
    with_all = step(remat=True, accumulate=2) if model == f"{LLAMA})" else found
    monkeypatch.setattr(large_vocabulary, "_LARGE_VOCABULARY", math.inf)
    assert_close([found, with_all], [step()] * 2)
    logits = 10 * 7 * VOCABULARY
    assert largest_array(step.jaxpr()) == logits
    if has_layer:
        assert largest_array(jaxpr) == logits * 3 // 7
        # Three pieces of three positions cover seven, and no product is taken twice.
        assert flops(jaxpr) - flops(step.jaxpr()) == 3 * 2 * 10 * 2 * (8 if model == "capped" else 16) * VOCABULARY


@pytest.mark.slow
def test_evaluation_in_pieces_scores_as_numpy_does(small, text):
    workload, job = first_job(small, *text, f"models={LLAMA})", "train.label_smoothing=0.25")
    program, val, sample = Program(workload), workload.data.val, workload.data.sample
    weights = program.init([job]).weights

    def log_shares(x):
        logits = jax.jit(program.network.apply)(jax.tree.map(lambda array: array[0], weights), x)[0]
        return special.log_softmax(np.asarray(logits, np.float64), axis=-1)

    def losses(split):
        return -np.take_along_axis(log_shares(split.x), split.y[..., None], axis=-1)[..., 0] * (split.y >= 0)

    columns = program.evaluate(weights, val).columns
    np.testing.assert_allclose(columns["loss"][0] * columns["count"][0], losses(val).sum(axis=1), rtol=1e-5)
    smoothed = program.evaluate.training_loss(weights, sample, program.evaluate(weights, sample))
    assert smoothed == pytest.approx(0.75 * losses(sample).mean() - 0.25 * log_shares(sample.x).mean(), rel=1e-5)
    score = program.evaluate._score
    assert largest_array(score._traced.jaxpr.jaxpr) < 2 * 2**15


@pytest.mark.slow
def test_the_compiler_reserves_less_memory_for_each(small, text, monkeypatch):
    model = "models=llama(width=32, depth=4, heads=2, context=64)"
    workload, job = first_job(small, *text, model, "train.batch_size=32")
    monkeypatch.setattr(large_vocabulary, "_PIECE_LOGITS", (2**17, 2**17))
    plain, *smaller = (
        step_bytes(Program(changed(workload, **train), single_threaded=True), job)
        for train in ({}, {"remat": True}, {"accumulate": 4})
    )
    assert max(smaller) < plain / 2


def test_micro_batches_that_do_not_fit_are_refused_or_pointed_out(small):
    with pytest.raises(InputError, match=r"accumulate \(3\) must divide batch_size \(16\)"):
        small.plan("train.accumulate=3")
    with pytest.raises(InputError, match="micro-batches of 2 or more"):
        small.plan("train.accumulate=16", "models=mlp(norm=batch)")
    (warning,) = small.plan(*ONE_ARM, "train.accumulate=2", "models=mlp(norm=batch)").manifest.warnings
    assert "each micro-batch of 8 examples" in warning


def test_tokens_per_param_gives_every_arm_the_steps_of_the_model_as_written(small, text):
    overrides = (*text, f"models={LLAMA})", "activations=relu,swiglu,prelu", "budget.match=none", "train.steps=None")
    arms = small.plan(*overrides, "train.tokens_per_param=2").manifest.arms
    block = 2 * 16 * 16 + 2 * 16 * 8 + 2 * 16 * 64 + 2 * 16 + 2 * 4
    steps = math.ceil(2 * (VOCABULARY * 16 + 2 * block + 16) / (10 * 7))
    assert len({arm.params for arm in arms}) == 3
    assert [arm.steps for arm in arms] == [steps] * 3
    assert arms[1].swap.key == small.plan(*overrides, f"train.steps={steps}").manifest.arms[1].swap.key
    with pytest.raises(InputError, match="epochs and tokens_per_param both"):
        small.plan(*overrides, "train.tokens_per_param=2", "train.epochs=1")
    with pytest.raises(InputError, match="tokens_per_param needs text"):
        small.plan("train.steps=None", "train.tokens_per_param=2")


def test_state_is_sharded_where_a_copy_would_crowd_a_device(small):
    workload, _ = first_job(small, "train.batch_size=6")
    state, auto = packing.least_bytes(workload), ExecutionSettings()
    for memory, shards, devices in ((3 * state, False, 2), (state, True, 4), (state // 3, True, 4)):
        workload = on(workload, H100, memory_bytes=memory, device_count=4)
        assert (packing.shards_state(workload, auto), packing.layout(workload, 1, auto)) == (shards, (None, devices))
        packing.require_room(workload, auto)
    with pytest.raises(InputError, match="training it takes"):
        packing.require_room(workload, ExecutionSettings(packing="solo"))


@pytest.mark.slow
def test_a_sharded_state_gives_the_scores_of_one_device(small, text):
    """Micro-batches of 5 do not divide among the four devices."""
    overrides = (*ONE_ARM, *text, f"models={LLAMA})", "activations=swiglu", "seeds=1", "train.steps=20")
    (alone,) = small.run(*overrides, out="alone").study.runs.values()
    forced = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "4"}
    how = ("execution.packing=fsdp", "train.remat=true", "train.accumulate=2", "probes.enabled=true")
    command = [sys.executable, "-m", "tests.models.sharded", small.config, small.out, *overrides, *how]
    process = subprocess.run(command, env=forced, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    (spread,) = actbench.load(small.out).study.runs.values()
    assert (spread.environment.packing, spread.environment.devices) == ("sharded", 4)
    assert spread.curves.val["loss"] == pytest.approx(alone.curves.val["loss"], rel=1e-4)
    assert len(spread.probes.final) == 2
