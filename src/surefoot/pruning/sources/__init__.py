"""Models and data named on the command line."""
