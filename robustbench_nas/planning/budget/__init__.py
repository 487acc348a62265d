"""Turning a time budget into sizes and lengths."""
