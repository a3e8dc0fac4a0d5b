"""Makes `python -m lit_ft` the same as the `lit-ft` command."""

from lit_ft.cli import main

if __name__ == "__main__":
    main()
