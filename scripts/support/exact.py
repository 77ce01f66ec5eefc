"""Formulas in mpmath, by way of Python's own parser, so that expected values owe nothing to actbench's."""

import itertools

import mpmath as mp
import numpy as np

NAMES = {
    name: getattr(mp, name) for name in ("exp", "log", "sqrt", "sin", "cos", "tanh", "cosh", "erf", "atan", "pi", "e")
}
NAMES |= {"sigmoid": lambda u: 1 / (1 + mp.exp(-u)), "softplus": lambda u: mp.log1p(mp.exp(u)), "Phi": mp.ncdf}


def exact(text, **knobs):
    return eval(f"lambda z: {text.replace('^', '**')}", NAMES | knobs)


def integral(slope, inputs, breaks=(), step=None):
    """From 0 to each input, in pieces that end at every break and are at most `step` long, or else double."""
    found = {0.0: mp.mpf(0)}
    for side in (-1, 1):
        reach = max(side * z for z in inputs)
        marks = np.arange(0, reach, step) if step else 2.0 ** np.arange(-2, np.log2(reach))
        ends = sorted({0.0, *marks.tolist(), *(side * z for z in (*inputs, *breaks) if 0 < side * z <= reach)})
        for near, far in itertools.pairwise(ends):
            found[side * far] = found[side * near] + mp.quad(slope, [side * near, side * far], method="gauss-legendre")
    return np.array([float(found[z]) for z in inputs])
