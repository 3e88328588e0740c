"""Meta-RL: the inner step, the meta-gradient, adapting, and running tasks here or on Ray."""
