"""This package compiles activations that are written as text, in the language of docs/activations.md.

`parser` reads the text into a `tree`, `rewrite` makes that numerically stable, `evaluation` and `integral` compute it,
and `define` wraps the result as an activation. `design` and `grammar` make new formulas.
"""
