"""Derivative-free optimisation.

The algorithms are in `solvers`, and a `Scheduler` hands out the points of each. `OptimizerState`
combines them behind ask and tell, for `Optimizer` and for the run loop of `minimize` in `driver`.
"""
