"""What a training step moves and repeats on H100s, read from XLA's optimised HLO."""

import dataclasses
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from actbench.forecast.kernels import read_kernels, total_seconds
from actbench.target import Target
from actbench.training.program import Program
from tests.small import ONE_ARM

BATCH, LENGTH, WIDTH, HIDDEN, VOCABULARY = 16, 1024, 768, 2176, 50_304
TOKENS = BATCH * LENGTH
pytestmark = pytest.mark.slow


def kernels_of(small, model, cards, *overrides, vocabulary=VOCABULARY):
    np.random.default_rng(0).integers(vocabulary, size=100_000).astype("<u2").tofile(small.root / "tokens.bin")
    data = ("data.source=tokens.bin", f"data.vocab_size={vocabulary}", "data.tokenizer=None", "budget.match=none")
    train = (f"train.batch_size={BATCH}", "train.dtype=bfloat16", "activations=swiglu", f"models={model}")
    (arm,) = small.plan(*ONE_ARM, *data, *train, *overrides).arms
    (workload, job), target = arm.job(arm.record.swap, 0), Target.of(f"h100x{cards}")
    program = Program(dataclasses.replace(workload, target=target), None, cards)
    return read_kernels(program.compiled_chunk(job).as_text(), target.card, program.chunk_steps)


@pytest.mark.parametrize("family", ["llama", "transformer"])
def test_a_step_passes_over_its_large_arrays_as_seldom_as_it_must(small, family):
    model = f"{family}(width={WIDTH}, depth=2, heads=12, hidden={HIDDEN}, context={LENGTH}, bias=False)"
    kernels = [kernel for kernel in kernels_of(small, model, 1) if kernel.kind == "elementwise"]

    def passes(width, counted):
        return sum(kernel.bytes for kernel in counted) / (2 * TOKENS * width)

    # The loss reads the logits. Its gradient reads them again, and is written.
    assert passes(VOCABULARY, [kernel for kernel in kernels if kernel.calls > 1]) < 3.2
    by_token = [
        k for k in kernels if k.calls == 1 and (f"[{BATCH},{LENGTH}" in k.results or f"[{TOKENS}," in k.results)
    ]
    hidden = [kernel for kernel in by_token if f"{HIDDEN}]" in kernel.results]
    # In each block SwiGLU reads two arrays and writes one, and its gradient reads three and writes two.
    assert passes(HIDDEN, hidden) == pytest.approx(2 * 8, rel=0.01)
    # Five norms take 2 passes each and their gradients 6, and rotary positions 8 in each block. The embedding and the
    # first block's sum take a few more. A copy in every block would add at least 4.
    assert passes(WIDTH, by_token) - passes(WIDTH, hidden) < 5 * 8 + 2 * 8 * (family == "llama") + 3


def test_eight_cards_share_muons_work_and_send_no_table_of_float32(small):
    """Four blocks have 16 square matrices and 12 oblong ones, so a card orthogonalises at most 2 and 2."""
    model = f"llama(width={WIDTH}, depth=4, heads=12, hidden={HIDDEN}, context={LENGTH})"
    kernels = kernels_of(small, model, 8, "train.optimizer=muon")

    def newton_schulz(columns):
        return 5 * 2 * WIDTH**2 * (2 * columns + WIDTH)

    flops = sum(
        kernel.flops
        for kernel in kernels
        if kernel.kind == "matmul" and "f32" in kernel.results and "jvp" not in kernel.source
    )
    assert flops == pytest.approx(2 * newton_schulz(WIDTH) + 2 * newton_schulz(HIDDEN))
    collectives = [kernel for kernel in kernels if kernel.kind == "collective"]
    assert sum(kernel.calls for kernel in collectives) < 16
    assert not [kernel for kernel in collectives if f"f32[{VOCABULARY}," in kernel.results]


def test_the_script_ranks_kernels_with_their_sources():
    script = Path(__file__).parents[3] / "scripts/benchmarks/kernels.py"
    command = [sys.executable, script, "85M", "--depth", "1", "--top", "1"]
    first = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout.splitlines()[-1]
    # GELU's gradient reads two arrays of 16 x 1,024 x 3,072 bfloat16 numbers, and writes one.
    assert first.startswith("| 302.0 | 1 |")
    assert "feed_forward/site" in first


def test_two_of_sixteen_experts_take_under_twice_the_step_of_a_dense_model_with_their_flops(small):
    """A small vocabulary leaves little other work to hide the experts behind."""
    model = f"llama(width=1024, depth=2, heads=8, context={LENGTH}"
    dense, mixture = (
        kernels_of(small, f"{model}, {sizes})", 1, vocabulary=2048)
        for sizes in ("hidden=2816", "hidden=1408, experts=16, active=2")
    )
    assert total_seconds(mixture) < 2 * total_seconds(dense)
