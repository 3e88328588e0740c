"""`speedup`, `max_drop` and `seconds`, and the intervals of scores."""

import dataclasses
import itertools
import time

import numpy as np
import pytest
import torch
from scipy import stats
from torch import nn

import surefoot
from surefoot.pruning import devices, schedule, sensitivity, tree
from surefoot.pruning.scores import Score
from surefoot.pruning.sublayers import WeightedMoments, validated_ridge_fit

import networks
from networks import Net, batches, made, make_context, prune, trained


class FakeTimer:
    """Half of the dense model's time is fixed, which the layers' times do not show."""

    seconds_per_model = 0.0

    def __init__(self, dense, *_):
        self._macs = networks.macs(dense)

    def module_seconds(self, _dense, stats, _stack):
        return {name: 1e-9 * macs for name, macs in stats.module_macs.items()}

    def speedup(self, model):
        return 2 / (1 + networks.macs(model) / self._macs)


def test_a_speedup_is_met_by_measurement_and_not_by_much(monkeypatch):
    monkeypatch.setattr("surefoot.pruning.preparation.OnnxTimer", FakeTimer)
    result = prune(trained(), speedup=1.4, search="sensitivity", round_to=1)
    assert 1.4 < FakeTimer(trained()).speedup(result.model) == result.report.speedup < 1.52
    assert "as fast" in str(result.report)
    with pytest.raises(surefoot.SurefootError, match=r"speedup=3 cannot be met.* 1\.8"):
        prune(trained(), speedup=3)


@pytest.mark.slow
def test_a_speedup_is_measured_in_onnxruntime():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(512, 2048), nn.ReLU(), nn.Linear(2048, 512))
    report = prune(model, [torch.randn(64, 16, 512)], speedup=1.5, repair="none").report
    assert report.speedup >= 1.5
    assert report.macs < 1


def test_a_larger_max_drop_gives_a_smaller_model_and_each_is_within_its_own():
    options = {"validation": batches(1000, 1), "search": "sensitivity", "round_to": 1}
    strict, loose = (prune(trained(), max_drop=x, **options).report for x in (0.02, 0.2))
    assert strict.drop <= 0.02 < loose.drop <= 0.2
    assert loose.macs < strict.macs < 0.7


def test_max_drop_says_when_nothing_can_go_or_when_another_limit_breaks_it():
    model, data = made(networks.plain), [networks.images()]
    report = prune(model, data, max_drop=1e-9, metric="fidelity").report
    assert report.macs == 1
    assert "nothing was removed" in report.notes[0]
    with pytest.warns(UserWarning, match="misses max_drop"):
        assert prune(model, data, max_drop=1e-9, macs=0.5, metric="fidelity").report.macs <= 0.5


def test_a_slower_machine_gets_fewer_samples_and_no_agent():
    workload = make_context(trained(), seconds=60).workload
    least, most = schedule.Counts(8, 8, 8, 8), schedule.Counts(*[4096] * 4)
    plans = []
    for seconds in (1e-5, 0.01, 0.1):
        slower = dataclasses.replace(workload, sample_seconds=seconds, mac_seconds=1e-11)
        plans.append(plan := schedule.make_schedule(slower, 1, least, most, validates=False))
        counts = schedule.Counts(plan.held_out, plan.search, plan.importance, plan.calibration)
        assert slower.total(counts) < 50
    assert [plan.method for plan in plans] == ["agent", "sensitivity", "sensitivity"]
    assert 4096 == plans[0].calibration > plans[1].calibration > 5 * plans[2].calibration


def test_too_little_time_is_said_at_the_start_with_what_is_needed(capsys):
    with pytest.warns(UserWarning, match=r"seconds=0\.001 is too little.*about \d"):
        report = prune(trained(), params=0.5, seconds=0.001, search="random", progress=True).report
    assert report.params <= 0.5
    assert "No time was left" in report.notes[1]
    assert "This takes about" in capsys.readouterr().err


def test_the_allocation_is_that_of_trying_every_width():
    budget = make_context(made(networks.plain), macs=0.4, round_to=1).budget
    losses = [weight * (1 - np.arange(17) / 16) ** 3 for weight in (1, 10, 0.3)]
    widths = np.array(list(itertools.product(*budget.allowed)))
    totals = sum(each[column] for each, column in zip(losses, widths.T, strict=True))
    found = budget.fit(sensitivity.allocate(budget, losses))
    ours = sum(each[width] for each, width in zip(losses, found, strict=True))
    assert ours <= 1.03 * totals[budget.usage(widths) <= 1].min()


def test_intervals_are_wilsons_and_the_paired_t_tests():
    rng = np.random.default_rng(0)
    dense = rng.random(300) < 0.9
    pruned = dense & (rng.random(300) < 0.95)
    before, after = (
        Score.from_terms("accuracy", np.stack([x, np.ones(300)]), 0) for x in (dense, pruned)
    )
    wilson = stats.binomtest(int(pruned.sum()), 300).proportion_ci(method="wilson")
    assert after.interval() == pytest.approx(wilson, abs=1e-5)
    paired = stats.ttest_rel(dense * 1.0, pruned * 1.0).confidence_interval()
    assert after.drop_interval(before) == pytest.approx(paired, abs=1e-3)
    assert before.drop_interval(before) == pytest.approx((-1.96 / 300, 1.96 / 300))


def test_a_lower_perplexity_is_better_and_its_drop_is_relative():
    low, high = (
        Score.from_terms("perplexity", np.array([[2 * x, 6 * x], [2, 6]]), 0)
        for x in np.log([20, 25])
    )
    assert high.drop_from(low) == pytest.approx(0.25)
    assert high.drop_interval(low) == pytest.approx((0.25, 0.25))
    assert low.is_as_good_as(high)
    assert not high.is_as_good_as(low)


def test_the_weighted_fit_is_numpys_and_cross_validation_shrinks_a_fit_to_noise():
    torch.manual_seed(0)
    layer, x, weights = nn.Linear(150, 2), torch.randn(8000, 150) + 1, torch.rand(8000)
    y = x @ torch.randn(150, 2) + 3 + torch.randn(8000, 2)
    rows = (np.column_stack([x, np.ones(8000)]), y.numpy())
    expected = np.linalg.lstsq(*(each * weights.sqrt().numpy()[:, None] for each in rows))[0]
    with torch.no_grad():
        moments = WeightedMoments(layer, 2)
        moments.add(x, weights, y)
        fit = moments.solve(1e-3)
        noise = zip(
            *(each.split(50) for each in (x[:400], weights[:400], torch.randn(400, 2))), strict=True
        )
        assert validated_ridge_fit(layer, 2, noise)[0].abs().max() < 0.03
    np.testing.assert_allclose(torch.vstack(fit), expected, atol=5e-3)
    squares = ((x @ fit[0] + fit[1] - y).square() - y.square()).sum(1)
    assert moments.error(fit) == pytest.approx((weights @ squares / weights.sum()).item(), rel=1e-4)


def test_accelerators_get_their_own_precision_and_a_recurrent_layer_in_training_mode(monkeypatch):
    assert devices.float64_device(torch.device("mps")).type == "cpu"
    assert devices.float64_device(torch.device("cuda", 1)) == torch.device("cuda", 1)
    assert not tree.is_close(torch.ones(3), torch.ones(3) + 3e-3)
    tolerance = devices.rounding_tolerance(torch.device("cuda"))
    with monkeypatch.context() as patch:
        patch.setattr(tree, "rounding_tolerance", lambda _: tolerance)
        assert tree.is_close(torch.ones(3), torch.ones(3) + 3e-3)

    modes = []

    class Recurrent(nn.GRU):
        def forward(self, x):
            output = super().forward(x)[0]
            if output.requires_grad:
                output.register_hook(lambda _: modes.append((self.training, self.dropout)))
            return output

    layers = nn.Linear(4, 16), nn.ReLU(), nn.Linear(16, 8), Recurrent(8, 8, 2, True, True, 0.5)
    model = Net(lambda n, x: n.layers(x), layers=nn.Sequential(*layers))
    result = prune(model, [torch.randn(64, 5, 4)], params=0.95, finetune_seconds=0.05)
    assert set(modes) == {(True, 0)}
    assert (result.model.layers[3].training, result.model.layers[3].dropout) == (False, 0.5)
    assert "layers.3" in result.report.left_alone


def test_a_slow_loader_is_read_for_part_of_the_time_and_as_far_again_on_resuming(monkeypatch):
    class Slow:
        def __iter__(self):
            for batch in batches(640):
                time.sleep(0.03)
                yield batch

    monkeypatch.setattr("surefoot.pruning.data.MIN_READING_SECONDS", 0)
    monkeypatch.setattr("surefoot.pruning.data.READING_SHARE", 1e-4)
    options = {"search": "random", "candidates": 2, "callback": lambda *_: True, "out": "run"}
    first = prune(trained(), Slow(), params=0.5, **options).report
    again = surefoot.resume("run", model=trained(), batches=batches(640), progress=False).report
    assert first.held_out < 100
    assert first.notes[0].startswith("Only the first")
    assert again.notes[0] == first.notes[0]
    assert not any("samples changed" in note for note in again.notes)


def test_a_cost_that_has_risen_out_of_reach_ends_the_fitting():
    budget = make_context(trained()).budget
    budget._user_cost, budget._cost_limit = lambda _: 2.0, 1.0
    with pytest.raises(surefoot.SurefootError, match="costs 2 against 1"):
        budget.fit(budget.uniform_ratios())
