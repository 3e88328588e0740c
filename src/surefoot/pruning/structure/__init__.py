"""Which channels go together, what they cost, and how they are cut."""
