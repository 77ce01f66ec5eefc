"""The rows of the compile matrix whose family has attention."""

import pytest

from tests.extras.gpu.test_matrix import check
from tests.training.matrix import FAMILIES, ROWS


@pytest.mark.parametrize("row", [row for row in ROWS if FAMILIES[row.family].heads], ids=str)
def test_a_studys_programs_compile_within_their_bounds(small, row):
    check(small, row)
