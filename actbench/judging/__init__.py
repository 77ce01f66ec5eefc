"""Turns scores that were trained elsewhere into a score table.

`files` reads the user's table, `columns` finds what each column means, and `rows` keeps the finished runs. `settings`
checks that the runs of an arm differ only in their seed, or in the settings among which `selection` chooses. `reading`
parses the chosen runs, `design` checks that they make a fair comparison, and `table` builds the result. A refusal may
carry the options that would fix it, and `table` follows those to a command that works.
"""

from actbench.judging.options import typed_columns, typed_conditions
from actbench.judging.table import judged

__all__ = ["judged", "typed_columns", "typed_conditions"]
