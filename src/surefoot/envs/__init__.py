"""Spaces, vector environments, environments written in JAX, and task distributions."""
