"""The compile matrix on XLA's GPU compiler: what each study's programs compute, send and hold on one card.

The families with attention are in test_matrix_attention.py, so that two workers share the rows.
"""

import math

import pytest

from actbench.forecast.kernels import read_kernels
from actbench.target import Target
from tests.training.matrix import FAMILIES, ROWS, VOCABULARY, functions_of, program_of

WORKSPACE_BYTES = 2**25
"""cuBLAS takes this much on an H100, whatever it multiplies."""
QUICKLY = {"xla_gpu_disable_gpuasm_optimizations": True, "xla_gpu_force_compilation_parallelism": 1}
"""These spare ptxas its optimisations. It still checks the assembly, and the HLO and the buffers stay as they are."""


class Compiled:
    """One card's part of a compiled program. For training, the kernels are those of one step."""

    def __init__(self, program, function, arguments):
        compiled = function.lower(*arguments).compile(function.options | QUICKLY)
        steps = program.chunk_steps if function is program.full_chunk else 1
        self.sizes = compiled.memory_analysis()
        self.kernels = read_kernels(compiled.as_text(), program.target.card, steps)

    def total(self, figure, *kinds):
        return sum(getattr(kernel, figure) for kernel in self.kernels if kernel.kind in kinds)

    @property
    def flops(self):
        return self.total("flops", "matmul", "attention", "convolution")


def check(small, row):
    program, job = program_of(small, row, Target.of(row.machine))
    functions = functions_of(program, job, every=row.has_every_program)
    compiled = {name: Compiled(program, *call) for name, call in functions.items()}
    assert (program.devices, program.placement.shards_state) == (row.cards, row.packing == "fsdp")
    check_attention(row, program, compiled)
    check_flops(row, program, compiled)
    check_traffic(row, program, compiled)
    check_state(row, program, compiled)
    check_temporaries(row, program, compiled)


def check_attention(row, program, compiled):
    """cuDNN takes every pass through attention in bfloat16, and none in float32."""
    train, is_fused = program.workload.train, FAMILIES[row.family].heads > 0 and row.dtype == "bfloat16"
    passes = {"training": (2 + train.remat) * train.accumulate, "evaluation": 1, "inference": 1}
    found = {name: compiled[name].total("calls", "attention") for name in passes}
    assert found == pytest.approx({name: count * is_fused for name, count in passes.items()})


def check_flops(row, program, compiled):
    """Each card does its own share of the FLOPs that the jaxpr counts, and not another card's too."""
    train = program.workload.train
    per_example = program.workload.counts.flops / train.batch_size * program.lanes / row.cards
    # Remat adds a forward pass. XLA may fill a strided convolution's gradient with zeros, in a stack or under FSDP.
    most = 3 if FAMILIES[row.family].convolves else 1.5 if train.remat else 1.15
    filling = FAMILIES[row.family].filling
    assert 0.9 < compiled["training"].flops / (per_example * train.batch_size) < most * filling
    for name, examples in (("evaluation", program.evaluate._batch_size), ("inference", train.micro_batch)):
        assert 0.3 < compiled[name].flops / (per_example * examples) < 0.5 * filling, name


def check_traffic(row, program, compiled):
    """A stack's cards never wait for each other. A divided run's send gradients and weights, but no activations."""
    if row.packing in ("solo", "stacked"):
        assert [name for name, each in compiled.items() if each.total("calls", "collective")] == []
        return
    train = program.workload.train
    # A tied table has two gradients. A ring sends 7/8 of an array to gather it, and as much again to sum it.
    numbers = program.workload.counts.params + (0 if FAMILIES[row.family].shape else VOCABULARY * 128)
    one_exchange = 2 * 7 / 8 * 4 * numbers
    exchanges = train.accumulate if row.packing == "fsdp" else 1
    # Muon hands each card a matrix, even where a model has fewer matrices than there are cards.
    exchanges += 8 * (train.optimizer == "muon")
    assert one_exchange / 4 < compiled["training"].total("bytes", "collective") < 1.1 * exchanges * one_exchange
    assert compiled["evaluation"].total("bytes", "collective") < one_exchange


def check_state(row, program, compiled):
    """A card holds the weights and Adam's two moments, or Muon's one, and updates them in place."""
    shares = row.cards if row.packing == "fsdp" else 1
    leaves = [leaf for leaf in program.network.leaves if leaf.trained]
    numbers = sum(leaf.size / (shares if len(leaf.shape) > 1 else 1) for leaf in leaves)
    copies = compiled["training"].sizes.alias_size_in_bytes / (4 * numbers * math.ceil(program.lanes / row.cards))
    assert (2 if program.workload.train.optimizer == "muon" else 3) <= copies < 3.2
    if initial := compiled.get("initialisation"):
        assert initial.sizes.temp_size_in_bytes < compiled["training"].sizes.alias_size_in_bytes


def check_temporaries(row, program, compiled):
    """A card works in less than twice the layers' outputs for its own examples. cuDNN keeps no attention scores."""
    family, train, is_half = FAMILIES[row.family], program.workload.train, row.dtype == "bfloat16"
    outputs = 2 * family.values if is_half else 4 * (family.values + 2 * family.heads * family.length**2)
    inputs = 4 * math.prod(family.shape or ())
    per_example = {"training": 2 * (inputs + outputs / train.accumulate)}
    per_example |= dict.fromkeys(("evaluation", "inference"), inputs + outputs)
    examples = {
        "training": train.batch_size,
        "evaluation": program.evaluate._batch_size,
        "inference": train.micro_batch,
    }
    fixed = WORKSPACE_BYTES + 4 * 4 * program.workload.counts.params * math.ceil(program.lanes / row.cards)
    for name, size in per_example.items():
        assert compiled[name].sizes.temp_size_in_bytes < fixed + size * examples[name] * program.lanes / row.cards, name


@pytest.mark.parametrize("row", [row for row in ROWS if not FAMILIES[row.family].heads], ids=str)
def test_a_studys_programs_compile_within_their_bounds(small, row):
    check(small, row)
