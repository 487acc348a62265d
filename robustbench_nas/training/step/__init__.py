"""One training step, and the parts that it is made of."""
