"""The built-in model families. Every file in this folder is imported, which registers the families in it.

In the names of tensors, B is the batch, L the length of a sequence, D the model's width, H the heads and K their width.
"""

import importlib
import pkgutil

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")
