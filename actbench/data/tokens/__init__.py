"""Token files, and text that is tokenised into such files. They are memory-mapped and streamed."""
