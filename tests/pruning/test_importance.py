import numpy as np
import torch
from torch.nn import functional

import networks
from networks import batches, images, made, make_context, trained


def test_a_copied_channel_is_removed_at_no_loss_though_it_is_the_largest():
    model = made(networks.plain)
    layer, norm, _ = model[0]
    for tensor in (layer.weight, norm.weight, norm.bias, norm.running_mean, norm.running_var):
        tensor.data[3] = tensor.data[7]
    norm.weight.data[[3, 7]] = 2
    context = make_context(
        model, [torch.randn(1000, 3, 8, 8, generator=torch.Generator().manual_seed(0))]
    )
    assert context.rankings[0][-1] in (3, 7)
    assert make_context(model, importance="magnitude").rankings[0][0] in (3, 7)
    x = images(32, 1)
    errors = [
        (small(x) - model(x)).abs().max()
        for small in (
            context.prune_and_repair(np.array([15, 16, 16]), full=True),
            context.prune([15, 16, 16]),
        )
    ]
    assert errors[0] < errors[1] / 20


def test_taylor_scores_are_finite_differences_of_each_samples_loss():
    context = make_context(trained(), batches(20), importance="taylor")
    model, (x, labels, *_) = made(networks.plain).double(), context.search_set
    model.load_state_dict(trained().state_dict())

    def losses(gate):
        outputs = model[1:](model[0](x.double()) * gate[:, None, None])
        return functional.cross_entropy(outputs, labels, reduction="none") / len(x)

    gradients = [
        (losses(1 + 1e-6 * row) - losses(1 - 1e-6 * row)) / 2e-6 for row in torch.eye(16).double()
    ]
    expected = torch.stack(gradients).square().sum(1).detach()
    torch.testing.assert_close(
        context.importance.scores[0].double(), expected, rtol=1e-2, atol=1e-10
    )
