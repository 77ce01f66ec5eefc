"""The search for new activations: it proposes formulas, screens them and ranks them by successive halving.

docs/activations.md shows how to use it.
"""
