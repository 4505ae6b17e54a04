"""`python -m treefold`."""

from treefold.cli import main

main()
