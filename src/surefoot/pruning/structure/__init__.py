"""Which channels are coupled, what they cost, and how they are removed."""
