"""Units of work: a spec, its key and how to compute it."""
