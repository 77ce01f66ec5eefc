"""What trains a study's runs: threads on this machine, Ray or Slurm. Workers share nothing but the study folder."""
