"""Simulators: rollouts, collection, and finite MDPs with exact answers."""
