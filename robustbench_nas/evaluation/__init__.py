"""Running attacks and checking what they return."""
