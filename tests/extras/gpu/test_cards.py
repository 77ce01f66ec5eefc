"""What XLA's GPU compiler makes of the cases that the compile matrix has no row for."""

import re

from actbench.target import Target
from tests.extras.gpu.test_matrix import Compiled
from tests.training.matrix import Row, functions_of, program_of


def training(small, row, *overrides):
    program, job = program_of(small, row, Target.of(row.machine), *overrides)
    return program, program.full_chunk, program.chunk_arguments(job)


def with_assembly(function, arguments, folder):
    dump = {"xla_dump_to": str(folder / "dump"), "xla_dump_emitter_re": "ptx"}
    compiled = function.lower(*arguments).compile(function.options | dump)
    return compiled, "".join(file.read_text() for file in (folder / "dump").glob("*.ptx"))


def test_sixteen_stacked_cnns_on_eight_cards_are_like_two_on_one(small):
    rows = (Row("cnn", "stacked", machine, "float32") for machine in ("h100x8", "h100"))
    sixteen, two = (Compiled(*training(small, row, "activations=relu")) for row in rows)
    assert sixteen.total("calls", "collective") == 0
    assert sixteen.sizes.temp_size_in_bytes < 1.2 * two.sizes.temp_size_in_bytes


def test_an_embeddings_gradient_is_summed_by_the_cards_own_addition(small, tmp_path):
    row = Row("llama", "solo", "a100", "bfloat16")
    _, function, arguments = training(small, row, "models=llama(width=16, depth=1, heads=1, context=8)")
    _, assembly = with_assembly(function, arguments, tmp_path)
    assert set(re.findall(r"\b(?:atom|red)\.\S*?\b(add|cas)\b", assembly)) == {"add"}


def test_cudnns_attention_on_several_cards_lowers_to_the_same_text_each_time(small):
    """The compilation cache hashes that text. JAX's own division of attention writes an object's address into it."""
    calls = [training(small, Row("llama", "sharded", "h100x8", "bfloat16")) for _ in range(2)]
    first, second = [function.lower(*arguments) for _, function, arguments in calls]
    assert "__cudnn$fmha" in first.as_text()
    assert first.as_text() == second.as_text()


def test_an_fsdp_llama_compiles_for_a_batch_that_the_cards_do_not_divide(small):
    row = Row("llama", "fsdp", "h100x8", "bfloat16")
    program, job = program_of(small, row, Target.of(row.machine), "train.batch_size=12")
    calls = {
        name: Compiled(program, *call).total("calls", "attention") for name, call in functions_of(program, job).items()
    }
    assert {name: round(count) for name, count in calls.items()} == {"training": 2, "evaluation": 1, "inference": 1}


def test_a_deterministic_run_has_neither_cudnns_attention_nor_an_atomic_sum(small, tmp_path):
    row, model = Row("llama", "sharded", "h100x8", "bfloat16"), "models=llama(width=16, depth=1, heads=1, context=64)"
    _, function, arguments = training(small, row, model, "train.batch_size=16", "execution.deterministic=true")
    compiled, assembly = with_assembly(function, arguments, tmp_path)
    assert "__cudnn$fmha" not in compiled.as_text()
    assert ".entry" in assembly
    assert not re.findall(r"\b(?:atom|red)\.\S*", assembly)
