"""Comparing strategies in seconds, on problems whose true values are known."""
