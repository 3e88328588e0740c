"""Derivative-free optimisation.

The algorithms are in `solvers`. A `Scheduler` turns them into asks and tells, and `OptimizerState`
records those. `Optimizer` hands that to users, and `minimize` drives it with a `Driver`.
"""
