"""From records to findings, with no files and no JAX.

`state` replays a study's tuning and sequential design from its records, and gives its score table (`scores`).
`results.Analysis` draws from such a table the verdicts (`paired`, `comparisons`), the findings (`luck`, `checks`,
`decisions`) and the speed-ups (`ladder`).
"""
