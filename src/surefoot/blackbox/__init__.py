"""Black-box minimisation: the ask/tell optimiser, `minimize`, and their runs."""
