"""The command: its arguments, settings, run folders and jobs."""
