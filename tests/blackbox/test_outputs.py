"""Named outputs: reading them, comparing them, and minimising one."""

import contextlib
import json
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import surefoot
from surefoot.base.errors import InputError
from surefoot.blackbox.outputs import numbers_in, parse_comparison
from surefoot.blackbox.printed import parse_named

FINITE = st.floats(allow_nan=False, allow_infinity=False)
LAYOUTS = [
    "MASS = {0}\nSTRESS = {1}\n",
    "MASS = 9\r\nconverged\r\n\r\nmass2: 1\r\nMASS={0} kg\r\n\x1b[1mSTRESS\x1b[0m : {1} N/mm^2\r\n",
    "mass={0}, stress={1}",
    "Total mass (kg) ..... : {0}\n Max stress [MPa] = {1}",
    '{{"mass": {0},\n "results": {{"stress": {1}}}}}',
    'solving\n{{"MASS": {0}, "STRESS": {1}}}\ndone',
]


def beam(x):
    """At the stress limit and the greatest height, the width is 0.6 and the mass 1.2."""
    width, height = x
    return {"MASS": width * height, "STRESS": 600 / (width * height**2), "note": "<b>ok"}


@given(FINITE, FINITE, st.sampled_from(LAYOUTS))
def test_any_two_outputs_are_read_back(mass, stress, layout):
    outputs = parse_named(layout.format(mass, stress))
    assert [numbers_in(outputs, name).item() for name in ("MASS", "STRESS")] == [mass, stress]


@pytest.mark.parametrize("text", ["1,234", "3 to 4", "- 5", "failed", "1m2.3s", "2.5k"])
def test_an_unclear_value_is_not_replaced_by_an_earlier_one(text):
    with pytest.raises(InputError, match="not a number"):
        numbers_in(parse_named(f"MASS = 1\nMASS = {text}"), "MASS")


@given(st.text("AB=:<>{}[]\"', .-1e\n", max_size=40))
def test_any_text_is_read_or_refused_clearly(text):
    assert isinstance(parse_named(text), dict)
    with contextlib.suppress(InputError):
        assert all(str(comparison) for comparison in parse_comparison(text))


@pytest.mark.parametrize(
    ("text", "excesses"),
    [
        ("A <= 250", [-247]),
        ("250≥A", [-247]),
        ("a > -1e1", [-13]),
        ("0 <= A <= B", [-3, 1]),
        ("A == 2.5", [0.5]),
    ],
)
def test_comparisons(text, excesses):
    assert [each.excess({"A": 3}, {"B": 2}).item() for each in parse_comparison(text)] == excesses


@pytest.mark.parametrize("text", ["A + B <= 1", "A <= 2,5", "A <= 5 MPa", "1 < 2", "open('x') < 1"])
def test_a_comparison_is_never_code(text):
    with pytest.raises(InputError, match="must compare a name"):
        parse_comparison(text)


@pytest.mark.parametrize("vectorized", [False, True])
@pytest.mark.charts
def test_a_dict_gives_the_objective_and_the_constraints(vectorized):
    def many(rows):
        return beam(rows.T) | {"note": ["<b>ok"] * len(rows)}

    result = surefoot.minimize(
        many if vectorized else beam,
        bounds=[(0.1, 2)] * 2,
        objective="MASS",
        constraints=["STRESS <= 250"],
        tol=1e-8,
        vectorized=vectorized,
        out="run",
    )
    np.testing.assert_allclose(result.x, [0.6, 2], rtol=1e-5)
    assert result.outputs == beam(result.x)
    rows = [json.loads(line) for line in Path("run/evaluations.jsonl").read_text().splitlines()]
    assert [row["outputs"] for row in rows] == [beam(row["x"]) for row in rows]
    report = Path("run/report.html").read_text()
    assert "STRESS &lt;= 250" in report
    assert "<b>ok" not in report


def test_a_warm_start_is_judged_by_the_new_limits_and_a_minus_maximises():
    arguments = {"bounds": [(0.1, 2)] * 2, "objective": "MASS"}
    surefoot.minimize(beam, budget=20, constraints="STRESS <= 1000", out="run", **arguments)
    strict = surefoot.minimize(
        beam, budget=1, constraints="STRESS <= 300", warm_start="run", **arguments
    )
    assert strict.success == (strict.outputs["STRESS"] <= 300)
    assert surefoot.minimize(beam, budget=20, **arguments | {"objective": "-MASS"}).fun == -4


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "Name the one to minimise"),
        ({"objective": "MAS"}, "Did you mean MASS"),
        ({"objective": "note"}, "not a number"),
        ({"objective": ["MASS", "STRESS"]}, "Several objectives are not supported"),
    ],
)
def test_a_wrong_name_stops_the_search(arguments, message):
    with pytest.raises(surefoot.SurefootError, match=message):
        surefoot.minimize(beam, bounds=[(0.1, 2)] * 2, **arguments)


@pytest.mark.parametrize(
    ("text", "full_name"),
    [
        ("STRESS(1) = 300\nSTRESS(2) = 100", "STRESS(1)"),
        ("stress (peak) = 300\nstress (mean) = 100", "stress (peak)"),
        ("MAX STRESS = 300 MIN STRESS = 10", "MAX STRESS"),
    ],
)
def test_outputs_that_share_a_word_are_kept_apart(text, full_name):
    with pytest.raises(InputError, match="could be"):
        numbers_in(parse_named(text), "STRESS")
    assert parse_comparison(f"{full_name} <= 250")[0].excess(parse_named(text), {}) == 50


def test_values_and_units_between_names_on_one_line():
    outputs = parse_named("status = ok mass = 3 kg loads = [1.5, -2D1 3]")
    assert (outputs["status"], outputs["mass"]) == ("ok", 3)
    assert numbers_in(outputs, "loads").tolist() == [1.5, -20, 3]


@pytest.mark.parametrize("text", ["[1.0, ****, 3.0]", "[1 2 ... 9]", "[1.0E+02-3.0E+02]"])
def test_a_list_with_a_gap_is_not_shortened(text):
    with pytest.raises(InputError, match="not a number"):
        numbers_in(parse_named(f"LOADS = {text}"), "LOADS")


def test_a_variable_does_not_stand_in_for_an_output_of_another_case():
    (limit,) = parse_comparison("T <= 300")
    assert limit.excess({"Max T": 400}, {"t": 0.5}) == 100
    with pytest.raises(InputError, match="no output T"):
        limit.excess({}, {"t": 0.5})


def test_an_infinite_output_may_meet_its_constraint():
    def unloaded(x):
        return {"M": x[0], "SAFETY": np.inf if x[0] < 0.5 else 3}

    result = surefoot.minimize(unloaded, [0.9], [(0, 1)], objective="M", constraints="SAFETY >= 2")
    assert (result.failures, result.fun) == (0, pytest.approx(0, abs=1e-6))


def test_a_target_for_a_maximised_output_has_that_outputs_sign():
    result = surefoot.minimize(lambda x: {"L": 10 * x[0]}, None, [(0, 1)], objective="-L", target=9)
    assert (result.stopped_by, result.outputs["L"] >= 9) == ("target", True)


def test_a_dict_without_the_objective_may_be_a_failure_also_in_a_warm_start():
    def meshed(x):
        return {"error": "mesh"} if x[0] > 0.7 else {"M": -x[0]}

    arguments = {"bounds": [(0, 1)], "objective": "M"}
    first = surefoot.minimize(meshed, budget=8, on_error="fail", out="run", **arguments)
    assert first.failures > 0
    assert (
        surefoot.minimize(meshed, budget=1, warm_start="run", on_error="fail", **arguments).fun
        <= first.fun
    )


@pytest.mark.parametrize("seed", range(4))
def test_a_noisy_result_meets_a_constraint_on_its_outputs(seed):
    rng = np.random.default_rng(seed)
    result = surefoot.minimize(
        lambda x: {"cost": x @ x + 0.05 * rng.normal(), "a": x[0]},
        [2, 2],
        [(-3, 3)] * 2,
        400,
        seed=seed,
        objective="cost",
        constraints="a >= 1",
        noisy=True,
    )
    assert (result.success, result.nfev) == (True, 400)
    assert 1 <= result.x[0] < 1.2


def test_a_noisy_result_whose_constraints_were_not_evaluated_claims_no_success():
    optimizer = surefoot.Optimizer([2, 2], bounds=[(-3, 3)] * 2, noisy=True)
    for _ in range(30):
        points = optimizer.ask(8)
        optimizer.tell(points, (points**2).sum(1), constraints=points[:, :1] - 1)
    assert not optimizer.result().success
    assert "constraints were not evaluated" in optimizer.result().message


@pytest.mark.parametrize(
    ("arguments", "warning"),
    [
        ({"maxfev": 3}, "the first applies: 7"),
        ({"jac": np.ones_like}, "jac is not used"),
        ({"warm_start": ([[0.5], [4]], [1, 2])}, "1 point out of bounds"),
    ],
)
def test_what_is_left_unused_gets_a_warning(arguments, warning):
    with pytest.warns(UserWarning, match=warning):
        surefoot.minimize(sum, bounds=[(0, 1)], budget=7, **arguments)
