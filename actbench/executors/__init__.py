"""Executors, which train a study's runs on this machine, on Ray or on Slurm. Workers share only the study folder."""
