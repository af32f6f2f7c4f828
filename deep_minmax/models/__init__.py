"""What is fitted once for a log: its dynamics, and its logging policy."""
