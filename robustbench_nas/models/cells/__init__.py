"""Networks of cells, built from a genotype."""
