"""The cascade, our suite of attacks."""
