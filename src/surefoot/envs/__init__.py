"""Spaces, and the ways to step environments: in process, in workers, vectorised, compiled."""
