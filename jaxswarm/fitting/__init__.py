"""Least squares and curve fits: a search, and the uncertainties of what it found."""
