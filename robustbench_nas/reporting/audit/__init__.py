"""Whether a search's scorers rank networks as proper trainings do."""
