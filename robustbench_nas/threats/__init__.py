"""The kinds of threat: which images an attacker may make of a clean one, and how to move among them."""
