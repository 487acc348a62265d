"""Figures, drawn from stored records alone."""
