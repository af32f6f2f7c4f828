"""Policies: one loader per format, and the probe that binds a policy to a log."""
