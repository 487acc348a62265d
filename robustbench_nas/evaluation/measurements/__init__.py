"""What is measured of a finished model, beside its accuracy under attacks."""
