"""Architecture search over a weight-sharing network."""
