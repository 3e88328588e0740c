"""Pure maths: losses, advantages, distributions, networks and running statistics."""
