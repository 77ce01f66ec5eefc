"""The figures of a study's report: what each shows, and how it is drawn."""
