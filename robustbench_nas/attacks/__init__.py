"""Attacks propose images; the evaluator judges them."""
