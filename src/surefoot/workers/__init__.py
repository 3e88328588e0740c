"""Supervised workers: threads, processes or Ray actors. Imports no JAX."""
