"""A study from end to end: its plan, its backlog of runs, its stages and its looks at the test set."""
