"""Turns what the user passes into checked arrays and traced functions."""
