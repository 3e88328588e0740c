import numpy as np
import pytest
import torch
from torch import nn

from surefoot.pruning.reconstruction import (
    find_refit_points,
    im2col,
    ridge_regression,
    rows_at,
    sample_positions,
    weight_matrix,
)

import networks
from networks import PRUNABLE, images, made, make_context, prune, trained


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
def test_im2col_times_the_weight_matrix_gives_the_layers_output(layer, shape):
    output = layer(x := torch.randn(3, 4, *shape))
    positions = sample_positions(layer, output, 1000)
    product = im2col(layer, x, output, positions) @ weight_matrix(layer).flatten(2).mT
    found = product.transpose(0, 1).flatten(1) + layer.bias
    torch.testing.assert_close(found, rows_at(layer, output, positions))


def test_the_solution_is_numpys_least_squares():
    rng = np.random.default_rng(0)
    x = rng.normal(1, 1, (20_000, 200))
    wanted = x @ rng.normal(size=(200, 3)) + rng.normal(2, 1, (20_000, 3))
    expected = np.linalg.lstsq(np.column_stack([x, np.ones(len(x))]), wanted)[0]
    x, wanted = (torch.tensor(each, dtype=torch.float32)[None] for each in (x, wanted))
    change, offset = ridge_regression(x, 0 * wanted, wanted, before_relu=False)
    np.testing.assert_allclose(change[0], expected[:-1], atol=0.01)
    np.testing.assert_allclose(offset[0, 0], expected[-1], atol=0.05)


def test_before_a_relu_negative_values_need_not_be_matched():
    x = torch.randn(1, 4000, 2, generator=torch.Generator().manual_seed(0))
    wanted = torch.where(x[..., :1] > 0, x[..., :1], 5 * x[..., :1])

    def error(before_relu):
        change, offset = ridge_regression(x.clone(), 0 * wanted, wanted, before_relu=before_relu)
        return ((x @ change + offset).relu() - wanted.relu()).square().mean()

    assert error(True) < error(False) / 3


def test_a_residual_branch_is_fitted_to_the_sum():
    found = find_refit_points(made(networks.residual), lambda model: model(images(2)))
    assert {
        point.layer: (point.norm, point.adds_shortcut, point.before_relu) for point in found
    } == {
        "stem.0": ("stem.1", False, True),
        "first.0": ("first.1", False, True),
        "second.0": ("second.1", True, True),
        "shortcut.0": ("shortcut.1", False, False),
        "head.2": (None, False, False),
    }


def test_a_layer_that_is_not_a_matrix_product_is_not_refitted():
    class Standardized(nn.Conv2d):
        def forward(self, x):
            return self._conv_forward(x, self.weight / self.weight.std(), self.bias)

    model = made(lambda: networks.between(Standardized(8, 8, 1)))
    found = find_refit_points(model, lambda model: model(images(2)))
    assert [point.layer for point in found] == ["a.0", "b.0", "head.2"]


def test_batchnorm_gets_the_statistics_of_the_narrower_model():
    context = make_context(trained(), repair="batchnorm")
    small = context.prune_and_repair(np.array([8, 8, 8]), full=True)
    reaching = small[1][0](small[0](context.search_set.inputs))
    torch.testing.assert_close(small[1][1].running_mean, reaching.mean((0, 2, 3)))
    torch.testing.assert_close(small[1][1].running_var, reaching.var((0, 2, 3)), rtol=1e-4, atol=0)


@pytest.mark.parametrize("name", PRUNABLE)
def test_least_squares_beats_the_other_repairs_on_new_inputs(name):
    model, x = made(PRUNABLE[name]), images(128, 1)
    errors = {
        repair: (prune(model, params=0.5, repair=repair).model(x) - model(x)).square().mean()
        for repair in ("least-squares", "batchnorm", "none")
    }
    assert errors["least-squares"] < 0.7 * min(errors["batchnorm"], errors["none"])
