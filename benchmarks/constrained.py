"""Constrained problems: engineering designs, CEC 2006 (from pymoo) and CUTEst (from S2MPJ).

The designs are the pressure vessel, welded beam and spring as Coello (2000) states them, and
Golinski's speed reducer.
"""

import numpy as np
from numpy import pi, sqrt

from counted import EQUALITY_TOL, Problem, Run, nothing, solve


def vessel_cost(x):
    shell, head, radius, length = x
    material = 0.6224 * shell * radius * length + 1.7781 * head * radius**2
    return material + shell**2 * (3.1661 * length + 19.84 * radius)


def vessel_limits(x):
    shell, head, radius, length = x
    volume = pi * radius**2 * (length + 4 * radius / 3)
    return 0.0193 * radius - shell, 0.00954 * radius - head, 1 - volume / 1_296_000


def beam_cost(x):
    weld, length, height, width = x
    return 1.10471 * weld**2 * length + 0.04811 * height * width * (14 + length)


def beam_limits(x):
    weld, length, height, width = x
    load, span, young, shear = 6000, 14, 30e6, 12e6
    arm = np.hypot(length, weld + height) / 2
    polar_moment = sqrt(8) * weld * length * (length**2 / 12 + (weld + height) ** 2 / 4)
    direct, torsional = load / (sqrt(2) * weld * length), load * (span + length / 2) / polar_moment
    stress = sqrt(direct**2 + direct * torsional * length + (torsional * arm) ** 2)
    buckling = 4.013 * young * height * width**3 / (6 * span**2)
    buckling *= 1 - height / (4 * span) * sqrt(young / shear)
    return (
        stress / 13_600 - 1,
        6 * load * span / (30_000 * width * height**2) - 1,
        weld - width,
        0.10471 * weld**2 + 0.04811 * height * width * (14 + length) - 5,
        0.125 - weld,
        4 * load * span**3 / (young * height**3 * width) - 0.25,
        1 - buckling / load,
    )


def spring_limits(x):
    wire, coil, turns = x
    shear = (4 * coil - wire) * coil / (12_566 * wire**3 * (coil - wire)) + 1 / (5108 * wire**2)
    return (
        1 - coil**3 * turns / (71_785 * wire**4),
        1 - 140.45 * wire / (coil**2 * turns),
        (wire + coil) / 1.5 - 1,
        shear - 1,
    )


def reducer_weight(x):
    (face, module, teeth), lengths, diameters = x[:3], x[3:5], x[5:]
    gears = 0.7854 * face * module**2 * (3.3333 * teeth**2 + 14.9334 * teeth - 43.0934)
    return gears + diameters**2 @ (7.4777 * diameters + 0.7854 * lengths - 1.508 * face)


def reducer_limits(x):
    (face, module, teeth), lengths, diameters = x[:3], x[3:5], x[5:]
    pitch = module * teeth
    stresses = sqrt((745 * lengths / pitch) ** 2 + [16.9e6, 157.5e6]) / ([110, 85] * diameters**3)
    ratios = [
        *(np.array([27, 397.5 / teeth]) / (face * module * pitch)),
        *(1.93 * lengths**3 / (pitch * diameters**4)),
        *stresses,
        *(pitch / 40, 5 * module / face, face / (12 * module)),
        *(([1.5, 1.1] * diameters + 1.9) / lengths),
    ]
    return np.array(ratios) - 1


PLATES = np.array([0.0625, 0.0625, 1, 1])
DESIGNS = {
    "vessel": Problem(
        vessel_cost, [0.0625, 0.0625, 10, 10], [6.1875, 6.1875, 200, 200], 5885.3328, vessel_limits
    ),
    "beam": Problem(beam_cost, [0.1] * 4, [2, 10, 10, 2], 1.724852, beam_limits),
    "spring": Problem(
        lambda x: (x[2] + 2) * x[1] * x[0] ** 2,
        [0.05, 0.25, 2],
        [2, 1.3, 15],
        0.012665233,
        spring_limits,
    ),
    "reducer": Problem(
        reducer_weight,
        [2.6, 0.7, 17, 7.3, 7.3, 2.9, 5],
        [3.6, 0.8, 28, 8.3, 8.3, 3.9, 5.5],
        2994.4711,
        reducer_limits,
    ),
    "vessel, whole plates": Problem(
        lambda x: vessel_cost(x * PLATES),
        [1, 1, 10, 10],
        [99, 99, 200, 200],
        6059.7143,
        lambda x: vessel_limits(x * PLATES),
        integer=(0, 1),
    ),
}
REPORTED = [
    "vessel",
    "beam",
    "spring",
    "reducer",
    *(f"g{n}" for n in (1, 4, 5, 6, 7, 9, 10, 13, 15)),
]
TUNING = [f"g{n}" for n in (3, 8, 11, 14, 16, 18, 19, 21, 23, 24)]
CUTEST = {
    "Unconstrained": "ROSENBR ZANGWIL2 SSI RECIPELS GROWTHLS NONCVXUN ROSENBRTU BROWNBS QING",
    "Bounds": "BRANIN PRICE3B PFIT3LS HIMMELP1 HS5 DGOSPEC WAYSEA2B",
    "Inequalities": "HS16 HS35 HS18 POLAK5 SIMPLLPA HS21 GIGOMEZ1",
    "Equalities": "BT10 HS62 BT6 HS28 BT9",
}
CUTEST_TUNING = {
    "Inequalities": "HS10 HS13 HS15 HS19 HS23 HS29 HS34 HS43 HS64 HS72 HS93 HS100 CB2 POLAK1 SNAKE",
    "Equalities": "HS6 HS7 HS26 HS27 HS39 HS46 HS47 HS56 HS61 HS63 HS71 HS77 BT1 BT7 MARATOS",
}


def design(name: str) -> Problem:
    if name in DESIGNS:
        return DESIGNS[name]
    from pymoo.problems import get_problem

    source, found = get_problem(name), {}

    def f(x):  # The constraints are asked for after it.
        source._evaluate(x[None], found)
        return np.ravel(found["F"])[0]

    g = (lambda _: found["G"]) if source.n_ieq_constr else nothing
    h = (lambda _: found["H"]) if source.n_eq_constr else nothing
    return Problem(f, source.xl, source.xu, np.ravel(source.pareto_front())[0], g, h)


def cutest(name: str) -> Problem:
    from optiprofiler.problem_libs.s2mpj.s2mpj_tools import s2mpj_load

    source = s2mpj_load(name)

    def g(x):
        return np.append(
            source.aub @ x - source.bub, source.cub(x) if source.m_nonlinear_ub else []
        )

    def h(x):
        return np.append(
            source.aeq @ x - source.beq, source.ceq(x) if source.m_nonlinear_eq else []
        )

    return Problem(
        source.fun,
        source.xl,
        source.xu,
        g=g if source.m_linear_ub + source.m_nonlinear_ub else nothing,
        h=h if source.m_linear_eq + source.m_nonlinear_eq else nothing,
        x0=source.x0,
    )


def evaluations_to_optimum(solver: str, name: str, seeds: list[int]) -> list[int | None]:
    """Until a feasible point is within 0.1%; None after 500 n, or for the slow COBYQA 60 n."""
    problem = design(name)
    goal = problem.optimum + 1e-3 * abs(problem.optimum)
    budget = (60 if solver == "COBYQA" else 500) * problem.dim
    runs = [solve(solver, Run(problem, budget, seed, goal)) for seed in seeds]
    return [len(run.best) if run.after(budget) <= goal else None for run in runs]


def cutest_values(solver: str, name: str, seeds: list[int]) -> dict[str, object]:
    """The start's value if it is feasible, and each run's after 20 and 100 (n + 1) evaluations.

    SciPy's solvers run once. Surefoot is told the tolerance by which equalities are judged.
    """
    problem = cutest(name)
    unit, options = problem.dim + 1, {"restarts": 1}
    if solver == "Surefoot":
        only_equalities = problem.h is not nothing and problem.g is nothing
        options = {"feasibility_tol": EQUALITY_TOL if only_equalities else None}
    start = Run(problem, 1, 0)
    start.simulate(start.x0)
    runs = [solve(solver, Run(problem, 100 * unit, seed), **options) for seed in seeds]
    values = [[run.after(20 * unit), run.after(100 * unit)] for run in runs]
    return {"start": start.after(1), "values": values}
