"""`python -m cellaccord`, which is also what `torchrun -m cellaccord` starts."""

from cellaccord.cli import main

if __name__ == "__main__":
    main()
