"""`python -m deep_minmax` is the `deep-minmax` command."""

from deep_minmax.command.cli import main

if __name__ == "__main__":
    raise SystemExit(main())
