"""Finding and configuring ops, strategies, defenses, attacks, models and datasets."""
