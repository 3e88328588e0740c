import torch

from surefoot.pruning.distillation import Distiller, orthogonalize, shuffled_batches
from surefoot.pruning.preparation import _cycle

import networks
from networks import images, make_context, prune, trained


def test_orthogonalizing_keeps_the_singular_vectors_and_evens_the_values():
    matrix = torch.randn(20, 6, generator=torch.Generator().manual_seed(0)) * torch.arange(1, 7)
    left, _, right = torch.linalg.svd(matrix, full_matrices=False)
    core = left.T @ orthogonalize(matrix) @ right.T
    torch.testing.assert_close(core, torch.diag(core.diag().clamp(0.65, 1.25)), atol=1e-4, rtol=0)


def test_fine_tuning_recovers_what_pruning_alone_lost():
    context = make_context(trained(), repair="none", learning_rate=0.03)
    small, fresh = context.prune([4, 4, 4]), images(256, 1)
    before = (small(fresh).argmax(1) == networks.classes(fresh)).float().mean()
    distiller = Distiller(small, context.dense, context.task, context.config)
    finetune_batches = shuffled_batches(context.search_set, 32)
    for step in range(200):
        distiller.step(next(finetune_batches), step / 200)
    after = (small(fresh).argmax(1) == networks.classes(fresh)).float().mean()
    assert before < 0.7 < 0.85 < after
    assert networks.same_weights(context.dense, trained())


def test_fine_tuning_that_harms_is_undone():
    report = prune(trained(), params=0.5, finetune_seconds=0.3, learning_rate=100).report
    assert report.accuracy_after == report.uniform.accuracy
    assert "was undone" in report.notes[0]


def test_a_loader_of_single_samples_does_not_hang_fine_tuning():
    singles = [x[None] for x in networks.images(3)]
    assert next(_cycle(singles, None, iter(["those that were read"]))) == "those that were read"
