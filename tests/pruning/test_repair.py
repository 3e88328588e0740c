import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

from surefoot.pruning.repair import finetune, muon, patches, refit, sites

import networks
from networks import SOUND, batches, bench, images, made, prune, trained


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (nn.Conv2d(4, 6, (3, 2), (2, 1), (1, 2), groups=2), (7, 5)),
        (nn.Conv2d(4, 4, 3, padding=2, dilation=2, groups=4, padding_mode="reflect"), (6, 6)),
        (nn.Conv2d(4, 3, 4, padding="same"), (6, 5)),
        (nn.Conv1d(4, 3, 5, 3, 2, padding_mode="circular"), (11,)),
        (nn.Conv3d(4, 2, 2, padding="valid"), (3, 4, 5)),
        (nn.ConvTranspose2d(4, 6, 3, 2, 1, 1, groups=2), (4, 3)),
        (nn.Linear(5, 3), (2, 5)),
    ],
)
@torch.no_grad()
def test_patches_times_the_matrix_is_the_layer(layer, shape):
    output = layer(x := torch.randn(3, 4, *shape))
    spots = patches.draw_spots(layer, output, 1000)
    product = patches.patches(layer, x, output, spots) @ patches.matrix(layer).flatten(2).mT
    found = product.transpose(0, 1).flatten(1) + layer.bias
    torch.testing.assert_close(found, patches.rows_at(layer, output, spots))


def test_the_solution_is_numpys_least_squares():
    rng = np.random.default_rng(0)
    x = rng.normal(1, 1, (20_000, 200))
    wanted = x @ rng.normal(size=(200, 3)) + rng.normal(2, 1, (20_000, 3))
    expected = np.linalg.lstsq(np.column_stack([x, np.ones(len(x))]), wanted)[0]
    x, wanted = (torch.tensor(each, dtype=torch.float32)[None] for each in (x, wanted))
    change, offset = refit.solve(x, 0 * wanted, wanted, rectified=False)
    np.testing.assert_allclose(change[0], expected[:-1], atol=0.01)
    np.testing.assert_allclose(offset[0, 0], expected[-1], atol=0.05)


def test_before_a_relu_negative_values_need_not_be_matched():
    x = torch.randn(1, 4000, 2, generator=torch.Generator().manual_seed(0))
    wanted = torch.where(x[..., :1] > 0, x[..., :1], 5 * x[..., :1])

    def error(rectified):
        change, offset = refit.solve(x.clone(), 0 * wanted, wanted, rectified=rectified)
        return ((x @ change + offset).relu() - wanted.relu()).square().mean()

    assert error(True) < error(False) / 3


def test_a_residual_branch_is_fitted_to_the_sum():
    found = sites.find_sites(made(networks.residual), lambda model: model(images(2)))
    assert {site.layer: site[1:] for site in found} == {
        "stem.0": ("stem.1", False, True),
        "first.0": ("first.1", False, True),
        "second.0": ("second.1", True, True),
        "shortcut.0": ("shortcut.1", False, False),
        "head.2": (None, False, False),
    }


def test_a_layer_that_is_not_a_plain_product_is_not_refitted():
    class Standardized(nn.Conv2d):
        def forward(self, x):
            return self._conv_forward(x, self.weight / self.weight.std(), self.bias)

    model = made(lambda: networks.between(Standardized(8, 8, 1)))
    found = sites.find_sites(model, lambda model: model(images(2)))
    assert [site.layer for site in found] == ["a.0", "b.0", "head.2"]


def test_a_copied_channel_is_removed_at_no_loss_though_it_is_the_largest():
    model = made(networks.plain)
    layer, norm, _ = model[0]
    for tensor in (layer.weight, norm.weight, norm.bias, norm.running_mean, norm.running_var):
        tensor.data[3] = tensor.data[7]
    norm.weight.data[[3, 7]] = 2
    work = bench(model, [torch.randn(1000, 3, 8, 8, generator=torch.Generator().manual_seed(0))])
    assert work.orders[0][-1] in (3, 7)
    assert bench(model, importance="magnitude").orders[0][0] in (3, 7)
    x = images(32, 1)
    errors = [
        (small(x) - model(x)).abs().max()
        for small in (work.build(np.array([15, 16, 16]), thorough=True), work.narrow([15, 16, 16]))
    ]
    assert errors[0] < errors[1] / 20


def test_taylor_scores_are_finite_differences_of_each_samples_loss():
    work = bench(trained(), batches(20), importance="taylor")
    model, (x, labels, _) = made(networks.plain).double(), work.pool
    model.load_state_dict(trained().state_dict())

    def losses(gate):
        outputs = model[1:](model[0](x.double()) * gate[:, None, None])
        return functional.cross_entropy(outputs, labels, reduction="none") / len(x)

    slopes = [
        (losses(1 + 1e-6 * row) - losses(1 - 1e-6 * row)) / 2e-6 for row in torch.eye(16).double()
    ]
    expected = torch.stack(slopes).square().sum(1).detach()
    torch.testing.assert_close(work.scores[0].double(), expected, rtol=1e-2, atol=1e-10)


def test_batchnorm_gets_the_statistics_of_the_narrower_model():
    work = bench(trained(), repair="batchnorm")
    small = work.build(np.array([8, 8, 8]), thorough=True)
    reaching = small[1][0](small[0](work.pool.inputs))
    torch.testing.assert_close(small[1][1].running_mean, reaching.mean((0, 2, 3)))
    torch.testing.assert_close(small[1][1].running_var, reaching.var((0, 2, 3)), rtol=1e-4, atol=0)


@pytest.mark.parametrize("name", SOUND)
def test_least_squares_beats_the_lesser_repairs_on_new_inputs(name):
    model, x = made(SOUND[name]), images(128, 1)
    errors = {
        repair: (prune(model, params=0.5, repair=repair).model(x) - model(x)).square().mean()
        for repair in ("least-squares", "batchnorm", "none")
    }
    assert errors["least-squares"] < 0.7 * min(errors["batchnorm"], errors["none"])


def test_orthogonalizing_keeps_the_singular_vectors_and_evens_the_values():
    matrix = torch.randn(20, 6, generator=torch.Generator().manual_seed(0)) * torch.arange(1, 7)
    left, _, right = torch.linalg.svd(matrix, full_matrices=False)
    core = left.T @ muon.orthogonalized(matrix) @ right.T
    torch.testing.assert_close(core, torch.diag(core.diag().clamp(0.65, 1.25)), atol=1e-4, rtol=0)


def test_fine_tuning_recovers_what_a_bare_cut_lost():
    work = bench(trained(), repair="none", learning_rate=0.03)
    small, fresh = work.narrow([4, 4, 4]), images(256, 1)
    before = (small(fresh).argmax(1) == networks.classes(fresh)).float().mean()
    tuner, lessons = (
        finetune.Tuner(small, work.dense, work.task, work.config),
        finetune.shuffled(work.pool, 32),
    )
    for step in range(200):
        tuner.step(next(lessons), step / 200)
    after = (small(fresh).argmax(1) == networks.classes(fresh)).float().mean()
    assert before < 0.7 < 0.85 < after
    assert networks.same_weights(work.dense, trained())


def test_fine_tuning_that_harms_is_undone():
    report = prune(trained(), params=0.5, finetune_seconds=0.3, learning_rate=100).report
    assert report.accuracy_after == report.uniform.accuracy
    assert "was undone" in report.notes[0]
