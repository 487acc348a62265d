"""Cheap looks at a model, for whatever could make its results wrong."""
