"""Ask/tell search strategies over categorical decisions."""
