"""Running attacks and judging what they return."""
