"""The trainer that search and final training share."""
