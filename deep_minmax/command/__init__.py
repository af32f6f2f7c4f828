"""The command without Hydra: its settings, run folders and jobs."""
