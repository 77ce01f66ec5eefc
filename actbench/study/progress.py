"""The callbacks through which a study reports its progress."""

from collections.abc import Iterator


class Progress:
    """Receives progress events and ignores them.

    The command line subclasses it to display them. Its methods may be called from several threads.
    """

    def announce(self, paragraphs: Iterator[str]) -> None:
        """Called before training, with the study's main settings and then an estimate of its time.

        The paragraphs are made as they are read, so a receiver that ignores them does not wait for the estimate.
        """

    def stage(self, description: str) -> None:
        """Called when a new part of the work begins."""

    def expect(self, runs: int, steps: int) -> None:
        """Called with upper bounds on the numbers of runs and training steps that remain."""

    def advance(self, runs: int, steps: int) -> None:
        """Called with the numbers of runs and training steps that have just been completed."""

    def warn(self, message: str) -> None:
        """Called with a warning that the user should see before the work ends."""

    def confirm(self, message: str, question: str) -> bool:
        """Called before a step that cannot be undone and seems unwise. Where nobody can answer, it goes ahead."""
        self.warn(message)
        return True
