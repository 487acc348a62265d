"""Run folders: plain files that are safe on a shared disk."""
