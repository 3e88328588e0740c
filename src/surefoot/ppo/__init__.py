"""Proximal policy optimisation: collect, update, train, and the resulting `Policy`."""
