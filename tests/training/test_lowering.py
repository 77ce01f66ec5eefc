"""Every family's training program lowers for a GPU and for a TPU, as those backends would get it."""

import jax
import pytest

from actbench.training.program import Program
from tests.small import ONE_ARM
from tests.training.targets import H100, on

FAMILIES = {
    "linear": "linear",
    "mlp": "mlp(width=24, depth=1, dropout=0.1)",
    "resmlp": "resmlp(width=8, depth=1)",
    "cnn": "cnn(width=4, depth=1)",
    "resnet": "resnet(width=4, depth=1)",
    "vit": "vit(width=8, depth=1, heads=2)",
    "transformer": "transformer(width=8, depth=1, heads=2, context=6)",
    "llama": "llama(width=8, depth=1, heads=2, kv_heads=1, context=6, qk_norm=True)",
}


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_a_stack_lowers_for_cuda_and_tpu(small, monkeypatch, family):
    (small.root / "text.txt").write_text("the quick brown fox jumps over the lazy dog\n" * 40)
    source = "text.txt" if family in ("transformer", "llama") else "digits"
    overrides = (
        f"models={FAMILIES[family]}",
        f"data.source={source}",
        "data.split=random",
        "train.dtype=bfloat16",
        "budget.match=none",
        "train.optimizer=muon" if family in ("cnn", "transformer") else "train.optimizer=adamw",
        *(("train.remat=true", "train.accumulate=2") if family == "llama" else ()),
    )
    if family == "llama":
        monkeypatch.setattr("actbench.training.step.piece_count", lambda task, positions: 2)
    (arm,) = small.plan(*ONE_ARM, *overrides, "activations=gated(swish(learn=True))").arms
    workload, job = arm.job(arm.record.swap, 0)
    program = Program(on(workload, H100), stack_size=2)
    exported = jax.export.export(program.full_chunk.jitted, platforms=["cuda", "tpu"])(*program.chunk_arguments(job))
    text = exported.mlir_module()
    assert exported.platforms == ("cuda", "tpu")
    assert ("stablehlo.convolution" in text) == (family in ("cnn", "resnet"))
    assert "callback" not in text
