"""Which channels to keep, and how to make up for the others."""
