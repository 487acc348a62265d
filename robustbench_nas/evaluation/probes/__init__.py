"""Cheap looks at a model, for whatever could make its figures wrong."""
