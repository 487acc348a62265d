"""From a grid file to checked blocks: its schema, profiles, sweeps and aliases."""
