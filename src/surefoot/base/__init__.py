"""Errors, config checks and files, and loading users' code. Imports no JAX."""
