"""The compile matrix covers every pair, and its programs lower for a TPU, whose compiler is not here."""

import itertools

import pytest

from actbench.models.family import MODELS
from actbench.target import Target
from tests.training.matrix import FAMILIES, OPTIONS, PACKINGS, ROWS, functions_of, program_of

TPU = Target("tpu", "TPU v5p", 95 * 2**30)


def test_the_matrix_has_every_pair_of_values_that_can_occur_together():
    factors = {
        "family": MODELS.builtin,
        "packing": PACKINGS,
        "dtype": ("float32", "bfloat16"),
        "card": ("h100", "a100"),
        "cards": (1, 8),
        **dict.fromkeys(OPTIONS, (False, True)),
    }
    pairs = {
        frozenset(pair)
        for names in itertools.combinations(factors, 2)
        for pair in itertools.product(*([(name, value) for value in factors[name]] for name in names))
    }
    never = [("solo", 8), ("sharded", 1), ("fsdp", 1)]
    pairs -= {frozenset([("packing", packing), ("cards", cards)]) for packing, cards in never}
    rows = [row for row in ROWS if row.family in MODELS.builtin]
    covered = {frozenset(pair) for row in rows for pair in itertools.combinations(row.factors.items(), 2)}
    assert [dict(pair) for pair in pairs ^ covered] == []
    assert FAMILIES.keys() >= MODELS.builtin.keys()


@pytest.mark.slow
@pytest.mark.parametrize("row", ROWS, ids=str)
def test_a_studys_programs_lower_for_a_tpu(small, row):
    functions = functions_of(*program_of(small, row, TPU), every=row.has_every_program)
    for name, (function, arguments) in functions.items():
        text = function.lower(*arguments).as_text()
        assert f"mhlo.num_partitions = {row.cards} " in text, name
        assert not any(foreign in text for foreign in ("callback", "cudnn", "CustomSPMDPartitioning")), name
        if name == "training":
            assert ("stablehlo.convolution" in text) == FAMILIES[row.family].convolves
            assert ("xbf16>" in text) == (row.dtype == "bfloat16")
