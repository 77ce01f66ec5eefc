"""The output of the commands other than a study's report."""
