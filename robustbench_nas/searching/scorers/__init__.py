"""How a search judges the networks that it tries."""
