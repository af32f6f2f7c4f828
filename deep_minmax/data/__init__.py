"""Logs: one reader per format, all ending in the same checked transitions."""
