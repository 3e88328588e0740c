"""Models and data that are legal, but not as a tutorial would have them."""

from collections import UserDict

import pytest
import torch
from torch import nn
from torch.nn import functional

import surefoot
from surefoot.base.errors import InputError
from surefoot.pruning.counting import model_stats
from surefoot.pruning.data import read_samples
from surefoot.pruning.reconstruction import damped_cholesky
from surefoot.pruning.samples import Samples

from networks import Net, batches, between, conv, fixed, head, images, made


def prune(model, data=None, **settings):
    settings = {"search": "uniform", "curve": 0, "progress": False} | settings
    return surefoot.pruning.prune(model, batches() if data is None else data, 0.7, **settings)


def keeps_activations(n, x):
    n.kept = [n.a(x)]
    return n.head(n.b(n.kept[0]))


def mirrored(n, x):
    return n.head(n.b(n.a(torch.cat([x, x.flip(3)])))).unflatten(0, (2, -1)).mean(0)


def sequence_first(n, x):
    return n.head(n.mlp(n.a(x).flatten(2).permute(2, 0, 1)).permute(1, 2, 0)[..., None])


def two_layers(wiring):
    return lambda: Net(wiring, a=conv(3, 16), b=conv(16, 16), head=head(16))


def mlp():
    return nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 16))


ODD = {
    "keeps activations": two_layers(keeps_activations),
    "joins a mirrored batch": two_layers(mirrored),
    "sequence first": lambda: Net(sequence_first, a=conv(3, 16), mlp=mlp(), head=head(16)),
    "by keyword": two_layers(lambda n, x: n.head(n.b[1](n.b[0](input=n.a(x))).relu())),
    "squeezes": two_layers(lambda n, x: n.head(n.b(n.a(x))).squeeze()),
    "spectral norm": lambda: between(nn.utils.spectral_norm(nn.Conv2d(8, 8, 1)), 8, 8),
}


@pytest.mark.parametrize("name", ODD)
def test_an_odd_model_is_pruned_and_repaired(name):
    model, x = made(ODD[name]), images(64, 1)
    model(x)  # Leaves a gradient's graph on whatever the model keeps.
    data = list(images(257 + 257).split(100))  # Each half is a whole chunk and one sample.
    errors = []
    for repair in ("least-squares", "none"):
        report = (result := prune(model, data, repair=repair, held_out=0.5)).report
        assert report.params <= 0.7
        errors.append((result.model(x) - model(x)).square().mean())
    assert errors[0] < errors[1] / 2


def test_a_head_that_forward_drops_does_not_block_the_trunk():
    def wiring(n, x):
        x = n.trunk(x)
        return n.one(x), n.other(x)

    model = made(lambda: Net(wiring, trunk=conv(3, 16), one=head(16), other=head(16)))
    result = prune(model, forward=lambda model, x: model(x)[0])
    assert [tuple(y.shape) for y in result.model(images(2))] == [(2, 4), (2, 4)]
    assert result.report.params <= 0.7


def test_attention_and_recurrent_weights_count_as_work():
    def wiring(n, x):
        return n.gru(n.attention(x, key=x[:, :2], value=x[:, :2])[0])[0]

    model = Net(wiring, attention=nn.MultiheadAttention(4, 2, batch_first=True), gru=nn.GRU(4, 3))
    stats = model_stats(model, lambda model: model(torch.ones(3, 5, 4)), 3)
    assert stats.macs == 16 * (5 + 2 + 2 + 5) + 2 * 5 * 2 * 4 + 5 * 3 * (4 * 3 + 3 * 3)


def test_rounding_errors_of_a_constant_input_can_be_factored():
    assert damped_cholesky(-1e-3 * torch.ones(50, 50), 1000).isfinite().all()


def test_the_order_of_samples_follows_every_input_and_names_are_dropped():
    def order(rows):
        data = [{"same": torch.ones(len(r)), "x": r, "file": ["a"] * len(r)} for r in rows.split(7)]
        return read_samples(data, "batches", 0)[0].inputs

    rows = torch.arange(20.0)
    assert order(rows).keys() == {"same", "x"}
    assert order(rows)["x"].equal(order(rows.flip(0))["x"])


@pytest.mark.parametrize("block", [1, 200, 1 << 20])
def test_samples_keep_their_labels_however_they_are_gathered(block, monkeypatch):
    monkeypatch.setattr("surefoot.pruning.data.BLOCK_BYTES", block)
    data = [(rows[:, None] / 2, rows) for rows in torch.arange(50).split(7)]
    samples, whole = read_samples(data, "batches", 0)
    assert whole
    assert sorted(samples.labels.tolist()) == list(range(50)) != samples.labels.tolist()
    assert samples.inputs[:, 0].equal(samples.labels / 2)


def test_without_labels_a_shifted_output_is_at_a_distance():
    result = prune(fixed(), [images()])
    assert "taken for class scores" in result.report.notes[0]
    loss = result._task.mean_loss(torch.ones(1, 4) + 2, Samples(None, None, torch.ones(1, 4)))
    assert loss.item() == pytest.approx(2)


def test_a_users_loss_may_ignore_samples():
    data = [(x, y.where(y == 0, -100)) for x, y in batches()]
    assert prune(fixed(), data, loss=functional.cross_entropy).report.params <= 0.7


def with_one_bad_label():
    data = batches()
    data[-1][1][-1] = 4
    return data


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"data": with_one_bad_label(), "loss": functional.cross_entropy}, "loss fails.*range"),
        ({"validation": [(torch.ones(8, 1, 8, 8), torch.ones(8).long())]}, "cannot run on"),
        ({"loss": lambda y, _: y.argmax(1).float().mean(), "importance": "taylor"}, "a gradient"),
        ({"loss": lambda y, _: y.numpy().mean(), "finetune_seconds": 1}, "gradient is needed"),
        ({"forward": lambda model, x: functional.dropout(model(x))}, "outputs are random"),
        ({"forward": lambda model, x: model(x) - torch.inf}, "not finite"),
        ({"data": batches()[0]}, "Put one batch in a list"),
    ],
)
def test_bad_input_is_named_before_the_search(options, message):
    with pytest.raises(InputError, match=message):
        prune(fixed(), **options)


def test_batches_keep_their_own_classes():
    class Batch(UserDict):
        def __getattr__(self, name):
            return (
                self.data[name]
                if name in vars(self).get("data", ())
                else object.__getattribute__(self, name)
            )

    class Image(torch.Tensor):
        pass

    data = [Batch(image=x.as_subclass(Image), label=y) for x, y in batches()]
    report = prune(fixed(), data, forward=lambda model, batch: model(batch.image)).report
    assert report.accuracy_after == prune(fixed()).report.accuracy_after


def test_convolutions_over_sequences_of_many_lengths_are_repaired():
    torch.manual_seed(0)
    layers = nn.Conv1d(4, 24, 3, padding=1), nn.ReLU(), nn.Conv1d(24, 3, 3, padding=1)
    model = Net(lambda n, x: n.layers(x.mT).mT, layers=nn.Sequential(*layers))
    data = [torch.randn(20, length, 4) for length in range(5, 15)]
    errors = [
        1 - prune(model, data, repair=r).report.accuracy_after for r in ("least-squares", "none")
    ]
    assert errors[0] < errors[1] / 2
