"""Does a gated unit of your own, a function of both projections, beat SwiGLU?

    scripts/actbench run configs/own_gate.py --test

`actbench plan` estimates the minutes on your machine. The clamped SwiGLU of gpt-oss is a plugin, in plugins/gates.py,
and learns one of its two knobs. dReLU is a formula. Both get SwiGLU's narrowed width.
"""

import actbench


def get_config():
    c = actbench.default_config()
    c.plugins = ["plugins/gates.py"]
    c.data.source = "mnist1d"
    c.models = ["resmlp(width=48, depth=2)"]
    c.activations = ["swiglu", 'clamped(learn=[alpha], name="gpt-oss")', 'formula("relu(g) * relu(u)", name="dReLU")']
    return c
