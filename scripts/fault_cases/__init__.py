"""The faults of scripts/faults.py, and the small study that suffers them."""
