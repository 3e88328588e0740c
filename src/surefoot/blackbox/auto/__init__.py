"""The default method: gradients learned in closed form, in a region that adapts."""
