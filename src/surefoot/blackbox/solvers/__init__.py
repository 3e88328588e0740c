"""One file for each algorithm. `base` says what a solver is, and `auto` combines them."""
