"""The search loop, its drivers, its results and its files."""
