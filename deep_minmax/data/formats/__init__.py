"""Other libraries' logs. Each reader only unpacks a file into columns, which then load as any others do."""
