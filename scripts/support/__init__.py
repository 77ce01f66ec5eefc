"""Code that both the benchmarks and the tests import: synthetic studies, and reference values for formulas."""
