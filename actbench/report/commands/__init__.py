"""The output of the commands that do not report a study's results, one module to a command."""
