"""Optimisations for the CPU backend."""
