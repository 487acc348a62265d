"""Named ways to train: grid keys with the source that they come from."""
