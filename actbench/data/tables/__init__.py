"""Tables: files to sheets of cells, cells to typed columns, and columns to features."""
