"""Training on Ray or Slurm. The driver and its workers share nothing but the study folder."""
