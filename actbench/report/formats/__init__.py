"""One module per output format, named as `--format` names it, each with a function `render(results, width)`."""
