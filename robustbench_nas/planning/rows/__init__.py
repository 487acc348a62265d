"""The stages behind each row of a table."""
