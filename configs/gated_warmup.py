"""Is it the short warm-up that holds SwiGLU back in gated.py? This was asked after that study's result was known.

    scripts/reproduce gated_warmup

About two minutes on two cores.
Result: it seems so. After a long warm-up its validation loss is 1.941 ± 0.010, against GELU's 1.960 ± 0.015.
Data: as for gated.py.
"""

import runpy
from pathlib import Path


def get_config():
    c = runpy.run_path(str(Path(__file__).with_name("gated.py")))["get_config"]()
    c.activations = ["gelu", "swiglu"]
    c.baselines = ["gelu"]
    c.train.warmup_steps = 300
    c.tune.learning_rates = []
    c.seeds = [100, 101, 102]
    c.profile.enabled = c.probes.enabled = False
    return c
