"""Exams, grids, norms and classical analysis, in numpy alone."""
