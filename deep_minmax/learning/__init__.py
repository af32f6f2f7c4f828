"""The equations, the stacked networks and the one training loop."""
