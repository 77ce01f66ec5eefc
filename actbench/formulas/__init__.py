"""Activations that are written as text. docs/formulas.md describes the language."""
