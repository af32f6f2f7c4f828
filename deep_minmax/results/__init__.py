"""Estimates and results as plain records: ranked, merged and stored."""
