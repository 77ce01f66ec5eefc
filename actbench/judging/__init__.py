"""Turns scores that were trained elsewhere into a score table.

`reading` parses the user's table, `design` checks that its runs make a fair comparison, and `table` builds the result.
"""

from actbench.judging.options import typed_conditions
from actbench.judging.table import judged

__all__ = ["judged", "typed_conditions"]
