"""`python -m raygpu` is the `raygpu` command."""

from raygpu.cli import main

main()
