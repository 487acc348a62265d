"""From a grid's blocks to keyed stages, with an estimate of their time."""
