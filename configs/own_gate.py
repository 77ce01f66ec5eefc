"""Does a gated unit of your own, a function of both projections, beat SwiGLU?

    scripts/actbench run configs/own_gate.py

About 35 seconds on two cores. The clamped SwiGLU of gpt-oss is a plugin, in plugins/gates.py, and learns one of its two
knobs. dReLU is a formula. Both get SwiGLU's narrowed width. Validation accuracy was 0.694 ± 0.025 for SwiGLU,
0.695 ± 0.006 for gpt-oss and 0.671 ± 0.016 for dReLU, so five seeds leave both comparisons inconclusive.
"""

import actbench


def get_config():
    c = actbench.default_config()
    c.plugins = ["plugins/gates.py"]
    c.data.source = "mnist1d"
    c.models = ["resmlp(width=48, depth=2)"]
    c.activations = ["swiglu", 'clamped(learn=[alpha], name="gpt-oss")', 'formula("relu(g) * relu(u)", name="dReLU")']
    return c
