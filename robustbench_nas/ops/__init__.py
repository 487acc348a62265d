"""The operations that a cell's edges choose from."""
