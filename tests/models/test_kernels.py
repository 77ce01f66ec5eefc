"""Which attention runs where, and that the choice changes nothing but speed, memory and rounding."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax._src.cudnn import fused_attention_stablehlo as cudnn

from actbench.models import Network, kernels
from actbench.models.budget import count
from actbench.models.flops import operations
from actbench.models.kernels import Kernels, attend
from actbench.target import Target
from actbench.training.compiling import Backend
from actbench.training.cpu import CpuBackend
from actbench.training.program import Program
from actbench.training.step import batch_loss
from tests.small import ONE_ARM
from tests.training.targets import H100, on

CONTEXT = 192


def language_model(small, *overrides, arguments=""):
    (small.root / "text.txt").write_text("the quick brown fox jumps over the lazy dog\n" * 200)
    model = f"models=transformer(width=32, depth=1, heads=2, context={CONTEXT}{arguments})"
    common = (
        "data.source=text.txt",
        "data.split=random",
        "data.tokenizer=None",
        "activations=gelu",
        "train.dtype=bfloat16",
        "train.batch_size=4",
    )
    (arm,) = small.plan(*ONE_ARM, *common, model, *overrides).arms
    return arm.job(arm.record.swap, 0)


@pytest.fixture
def pretended_h100(monkeypatch):
    """JAX then traces cuDNN's attention, though it cannot lower it."""
    monkeypatch.setattr(cudnn, "check_cudnn_version", lambda: 91100)
    monkeypatch.setattr(cudnn, "check_compute_capability", lambda capability: float(capability) <= 9)


@pytest.mark.parametrize(
    ("capability", "dtype", "length", "head_width", "dropout", "expected"),
    [
        (9.0, "bfloat16", 1024, 64, False, "cudnn"),
        (9.0, "bfloat16", 197, 256, False, "cudnn"),
        (8.0, "bfloat16", 64, 128, False, "cudnn"),
        (8.0, "bfloat16", 1024, 256, False, "xla"),
        (9.0, "bfloat16", 1024, 12, False, "xla"),
        (9.0, "bfloat16", 16, 64, False, "xla"),
        (9.0, "float32", 1024, 64, False, "xla"),
        (9.0, "bfloat16", 1024, 64, True, "unfused"),
        (7.5, "bfloat16", 1024, 64, False, "unfused"),
        (7.5, "float32", 1024, 64, False, "xla"),
        (None, "bfloat16", 1024, 64, False, "xla"),
        (None, "float32", 1024, 64, True, "unfused"),
    ],
)
def test_the_choice_for_each_device_dtype_and_shape(small, capability, dtype, length, head_width, dropout, expected):
    (arm,) = small.plan(*ONE_ARM).arms
    workload, shape = arm.job(arm.record.swap, 0)[0], (jnp.dtype(dtype), length, head_width, dropout)
    target = dataclasses.replace(H100, compute_capability=capability)
    assert Backend(target).kernels(workload).attention(*shape) == expected
    assert CpuBackend(target).kernels(workload).attention(*shape) == "unfused"
    without_cudnn = expected.replace("cudnn", "xla")
    assert Backend(target, deterministic=True).kernels(workload).attention(*shape) == without_cudnn
    assert (
        Backend(target).kernels(dataclasses.replace(workload, own_optimizer=object())).attention(*shape)
        == without_cudnn
    )


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("fused", [False, True])
def test_each_form_is_the_textbook_formula(causal, fused):
    query, key, value = np.random.default_rng(0).normal(size=(3, 2, 5, 3, 4)).astype(np.float32)
    shares = np.exp(np.einsum("bqhk,bshk->bhqs", query, key) / 2) * (np.tri(5) if causal else 1)
    expected = np.einsum("bhqs,bshk->bqhk", shares / shares.sum(-1, keepdims=True), value)
    with kernels.using(Kernels(fused_attention=fused)), jax.default_matmul_precision("highest"):
        np.testing.assert_allclose(attend(*map(jnp.asarray, (query, key, value)), causal, None), expected, atol=1e-5)


CUDNN = Kernels(fused_attention=True, compute_capability=9.0, cudnn=True)
HALF, SINGLE = ("bfloat16",) * 3, ("float32",) * 3


@pytest.mark.parametrize(
    ("length", "keys", "causal", "value_width", "dtypes"),
    [
        (65, 65, True, 8, HALF),
        (81, 81, False, 8, HALF),
        (64, 5, False, 16, HALF),
        (6, 6, True, 3, SINGLE),
        (6, 6, True, 8, ("float32", "float32", "bfloat16")),
    ],
)
def test_fused_attention_takes_what_the_unfused_form_does(monkeypatch, length, keys, causal, value_width, dtypes):
    """XLA's kernel stands in for cuDNN's, and gets the same padded arguments."""
    real = jax.nn.dot_product_attention
    monkeypatch.setattr(
        jax.nn, "dot_product_attention", lambda *parts, **options: real(*parts, **options | {"implementation": "xla"})
    )
    rng, shapes = np.random.default_rng(0), ((2, length, 4, 8), (2, keys, 2, 8), (2, keys, 2, value_width))
    # Most scores are far below the 0 of a padded key, which would take nearly all the weight if it were seen.
    parts = [
        rng.normal(mean, size=shape).astype(t) for mean, shape, t in zip((1.5, -1.5, 1), shapes, dtypes, strict=True)
    ]
    upstream = rng.normal(size=(2, length, 4, value_width)).astype(dtypes[2])

    def with_gradients(choice):
        with kernels.using(choice):
            mixed, backward = jax.vjp(lambda *parts: attend(*parts, causal), *parts)
        return mixed, *backward(upstream)

    for found, expected in zip(*jax.jit(lambda: (with_gradients(CUDNN), with_gradients(Kernels())))(), strict=True):
        assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
        found, expected = np.asarray(found, np.float32), np.asarray(expected, np.float32)
        assert np.linalg.norm(found - expected) < (1e-5 if dtypes == SINGLE else 0.03) * np.linalg.norm(expected)


@pytest.mark.parametrize(("length", "causal"), [(65, True), (81, False), (197, False)])
def test_cudnn_accepts_an_odd_length_in_a_stack(pretended_h100, length, causal):
    def total(x):
        return jnp.square(attend(x, x, x, causal)).sum()

    with kernels.using(CUDNN):
        traced = jax.make_jaxpr(jax.vmap(jax.grad(total)))(jax.ShapeDtypeStruct((3, 2, length, 2, 8), "bfloat16"))
    names = [operation.equation.primitive.name for operation in operations(traced.jaxpr)]
    assert sum(name.startswith("dot_product_attention") for name in names) == 2


@pytest.mark.slow
def test_attention_dropout_acts_in_training_only_and_keeps_the_initial_weights(small):
    found = {}
    for arguments in ("", ", attention_dropout=0", ", attention_dropout=0.5"):
        workload, job = language_model(small, "train.dtype=float32", arguments=arguments)
        network, x = Network(workload.model_config), workload.data.sample.x[:2]
        weights = jax.jit(network.init)(jax.random.key(0), job.hyperparameters)
        apply = jax.jit(network.apply, static_argnums=2)
        (first, state), evaluated = apply(weights, x, True), apply(weights, x, False)[0]
        found[arguments] = job.id, evaluated, first, apply(weights._replace(state=state), x, True)[0]
    (plain_id, plain, *_), (zero_id, *_), (dropped_id, evaluated, first, second) = found.values()
    assert plain_id == zero_id != dropped_id
    np.testing.assert_array_equal(evaluated, plain)
    assert not np.allclose(first, evaluated, atol=1e-3)
    assert not np.allclose(first, second, atol=1e-3)


def test_flops_do_not_depend_on_the_kernel(small, pretended_h100):
    workload, _ = language_model(small)
    tokens, width, vocabulary = 4 * CONTEXT, 32, workload.data.task.out_dim
    by_hand = 6 * tokens * (12 * width**2 + 2 * CONTEXT * width + width * vocabulary)
    choices = Kernels(), Kernels(fused_attention=True), Backend(H100).kernels(workload)
    assert [count(Network(workload.model_config, choice), 4).flops for choice in choices] == [by_hand] * 3
    assert workload.counts.flops == by_hand


@pytest.mark.parametrize("stack", [None, 3])
def test_with_cudnn_a_step_is_traced_without_the_scores(small, pretended_h100, stack):
    workload, job = language_model(small)
    program = Program(on(workload, H100), stack)
    jaxpr = program.full_chunk.jitted.trace(*program.chunk_arguments(job)).jaxpr.jaxpr
    equations = [operation.equation for operation in operations(jaxpr)]
    assert sum(equation.primitive.name.startswith("dot_product_attention") for equation in equations) == 2
    assert not [v for equation in equations for v in equation.outvars if v.aval.shape.count(CONTEXT) > 1]


def test_with_cudnn_a_large_llama_step_keeps_its_heads_grouped(small, monkeypatch, pretended_h100):
    model = f"models=llama(width=32, depth=1, heads=4, kv_heads=2, context={CONTEXT})"
    workload, job = language_model(small, model, "train.remat=true", "train.accumulate=2")
    monkeypatch.setattr("actbench.training.step.piece_count", lambda task, positions: 2)
    program = Program(on(workload, H100))
    jaxpr = program.full_chunk.jitted.trace(*program.chunk_arguments(job)).jaxpr.jaxpr
    calls = [op.equation for op in operations(jaxpr) if op.equation.primitive.name.startswith("dot_product_attention")]
    # The forward pass, that pass again, and the backward pass, each on a micro-batch.
    assert [[v.aval.shape for v in call.invars[:2]] for call in calls] == [[(2, CONTEXT, 4, 8), (2, CONTEXT, 2, 8)]] * 3


@pytest.mark.skipif(
    (Target.local().compute_capability or 0) < 8, reason="cuDNN's attention needs an NVIDIA GPU, Ampere or later"
)
def test_on_a_gpu_the_compiled_program_holds_no_scores_and_trains_as_the_unfused_one(small, monkeypatch):
    workload, job = language_model(small)
    losses = []
    for fused in (True, False):
        program = Program(workload)
        assert (f"{CONTEXT},{CONTEXT}]{{" not in program.compiled_chunk(job).as_text()) == fused
        indices = program.padded(np.arange(40).reshape(1, 10, 4))
        losses.append(float(program.chunk(program.init([job]), indices, 0, 10)[1].loss_sum[0]))
        monkeypatch.setattr(Backend, "kernels", lambda self, workload: Kernels())
    assert losses[0] == pytest.approx(losses[1], rel=0.02)


def kept_for_backward(workload, job, choice):
    network, sample = Network(workload.model_config, choice), workload.data.sample
    weights = jax.eval_shape(network.init, jax.random.key(0), job.hyperparameters)

    def backward(weights):
        return jax.vjp(
            lambda p: batch_loss(workload, network, p, weights.state, sample.x[:4], sample.y[:4])[0], weights.params
        )[1]

    large = 4 * CONTEXT * workload.data.task.out_dim
    return {array.dtype.name for array in jax.tree.leaves(jax.eval_shape(backward, weights)) if array.size >= large}


@pytest.mark.parametrize("activation", ["gelu", "swiglu", "prelu"])
def test_a_bfloat16_step_keeps_no_float32_activations_or_logits(small, pretended_h100, activation):
    workload, job = language_model(small, f"activations={activation}")
    choice = Backend(H100).kernels(workload)
    assert "float32" in kept_for_backward(workload, job, dataclasses.replace(choice, recompute=False))
    assert "float32" not in kept_for_backward(workload, job, choice)


@pytest.mark.slow
def test_computing_a_layer_again_changes_no_gradient(small):
    workload, job = language_model(small, "activations=gated(swish(learn=True))")
    x, y, gradients = workload.data.sample.x[:4], workload.data.sample.y[:4], []
    weights = jax.jit(Network(workload.model_config).init)(jax.random.key(0), job.hyperparameters)
    for choice in (Kernels(), Kernels(recompute=True)):
        network = Network(workload.model_config, choice)
        gradient = jax.jit(
            jax.grad(lambda p, network=network: batch_loss(workload, network, p, weights.state, x, y)[0])
        )
        gradients.append(jax.tree.leaves(gradient(weights.params)))
    for plain, again in zip(*gradients, strict=True):
        assert np.linalg.norm(again - plain) <= 0.03 * np.linalg.norm(plain) + 1e-4
