"""Training of policies by proximal policy optimisation."""
