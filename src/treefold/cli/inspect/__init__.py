"""`treefold inspect`: what folding saves on a batch, and why it does not save more."""
