"""Attackers with trained weights."""
