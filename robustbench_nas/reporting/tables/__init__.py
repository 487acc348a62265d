"""Results arranged in rows and columns, in no particular format."""
