"""Search spaces, which turn a strategy's choices into networks."""
