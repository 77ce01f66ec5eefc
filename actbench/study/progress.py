"""How a study tells its caller where it is."""


class Progress:
    """Ignores everything. The command line overrides it. Calls may come from several threads."""

    def stage(self, description: str) -> None:
        """A new part of the work begins."""

    def expect(self, runs: int, steps: int) -> None:
        """This much training remains, at most."""

    def advance(self, runs: int, steps: int) -> None:
        """Some runs finished, or some steps were taken."""

    def warn(self, message: str) -> None:
        """Something that the user should see before the work ends."""
