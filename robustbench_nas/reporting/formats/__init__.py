"""Each form in which a report is written. A format lays out and escapes; it works out no number."""
