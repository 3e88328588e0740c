"""How wide each group should be."""
