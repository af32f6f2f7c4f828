"""What estimators share: the problem that they are given, critics, ratios and exact solves."""
