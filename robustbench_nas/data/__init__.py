"""Datasets, their splits and batch augmentation."""
