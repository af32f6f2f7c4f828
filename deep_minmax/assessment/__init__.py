"""How far an estimate can be trusted: intervals, coverage, verdicts and rankings."""
