"""This package imports a PyTorch module or function as an activation.

`tracer` runs the original forwards and backwards, and notes an expression for every element. `lifting` shows that all
elements have the same one, `translator` makes a `Translation` of it, and `verification` compares that with the
original. Only those modules, and `original`, need PyTorch. `interpreter` evaluates a translation with JAX, and
`imports` finds the one that a spelling names.
"""

from actbench.translation.imports import Imports, from_torch

__all__ = ["Imports", "from_torch"]
