"""The standard suite of `actbench bench`: its tasks, its candidates, and the run of it all."""
