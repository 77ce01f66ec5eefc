"""Estimates what a study would cost on cards that are not there, by compiling its programs for them."""
