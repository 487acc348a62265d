"""From a grid to a plan, and from a plan to finished stages."""
