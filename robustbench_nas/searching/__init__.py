"""Architecture search: spaces, scorers, and the loops that join them to a strategy."""
