"""Saving models, and opening those that users bring."""
