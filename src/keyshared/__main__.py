"""`python -m keyshared` is the `keyshared` command."""

from keyshared.cli import main

if __name__ == "__main__":
    main()
