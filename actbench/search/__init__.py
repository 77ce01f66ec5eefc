"""Proposing activations, screening them, and promoting the best. docs/search.md describes it."""
