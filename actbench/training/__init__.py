"""Training, from a workload and its jobs to records and weights. It knows nothing of stages or of test data.

Read `workload`, `step`, `program` and `loop` in that order. A *run* trains one seed at one learning rate. Runs that
share a program may be *stacked* under `vmap`, each in its own *lane*: an index of every array's first axis. A single
run has one lane, so both cases share their code. A *chunk* is the steps that one call of the compiled program takes.
"""
