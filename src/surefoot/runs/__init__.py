"""The run folder: checkpoints, metrics, progress and the report. Imports no JAX."""
