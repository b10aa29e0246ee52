"""`python -m blt_reasoner`, which is the form that `torchrun -m` needs."""

from blt_reasoner.cli import main

if __name__ == "__main__":
    main()
