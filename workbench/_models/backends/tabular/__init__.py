"""Models that score the rows of a table. `table` gives them all the same tensors."""
