"""The output of the commands other than a study's report, with one module for each command."""
