"""From the names in a grid to plugins, datasets and networks."""
