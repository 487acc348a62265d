"""The numbers of a report, worked out from a run's stored records."""
