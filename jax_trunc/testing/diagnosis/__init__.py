"""Heuristics that explain and locate mismatches."""
