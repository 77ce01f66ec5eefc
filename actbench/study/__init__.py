"""A study from end to end: its plan, its stages, and what runs them."""
