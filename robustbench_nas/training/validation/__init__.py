"""Checks of a network on held-out images while it trains."""
