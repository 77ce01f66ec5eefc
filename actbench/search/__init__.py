"""The search for new activations: it proposes formulas, screens them and ranks them by successive halving.

See docs/search.md.
"""
