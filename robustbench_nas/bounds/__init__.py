"""Bounds on what a network can compute from any allowed image."""
