"""Selection, intervals and verdicts: pure functions of a study's records."""
