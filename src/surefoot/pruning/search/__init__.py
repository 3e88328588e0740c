"""The search for the number of channels that each group keeps."""
