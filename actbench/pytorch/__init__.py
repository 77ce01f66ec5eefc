"""PyTorch in and out: importing a module as an activation, and exporting an activation as a module."""
