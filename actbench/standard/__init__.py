"""The standard suite of `actbench bench`: its tasks, its candidates, its shared baselines and the run of it all."""
