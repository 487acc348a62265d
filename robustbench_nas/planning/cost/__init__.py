"""What a plan will cost in arithmetic, memory and time."""
