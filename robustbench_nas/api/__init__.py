"""The verbs of rbnas, for Python and for the command alike."""
