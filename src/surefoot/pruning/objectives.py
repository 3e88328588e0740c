"""What a model's outputs are, and so how far a pruned model's lie from the dense model's."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol

import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn import functional

from surefoot.pruning import padding, tree
from surefoot.pruning.samples import Mask, Samples, is_per_token
from surefoot.pruning.tree import TensorTree

IGNORE_INDEX = -100
TEMPERATURE = 4.0
"""It softens a classifier's outputs, which are nearly certain on the data that trained it."""
TOP_K = 64
TOKEN_WEIGHT = 0.25
"""The part of an embedding model's loss that goes to single tokens, which users may also read."""


class Objective(Protocol):
    def distillation_loss(self, outputs: TensorTree, samples: Samples) -> Float[Tensor, " samples"]:
        """The divergence of each sample's outputs from its dense outputs."""

    def fisher_probe(self, outputs: TensorTree, mask: Mask) -> Float[Tensor, ""]:
        """A random projection whose gradient's covariance is the loss's curvature."""


@dataclass(frozen=True)
class Values(Objective):
    """Any outputs. The loss is the squared error over each output's variance."""

    variances: tuple[float, ...] = ()

    def distillation_loss(self, outputs: TensorTree, samples: Samples) -> Float[Tensor, " samples"]:
        student, teacher = tree.float_leaves(outputs), tree.float_leaves(samples.dense_outputs)
        triples = zip(student, teacher, self.variances, strict=True)
        errors = [
            _sample_means((a - b) ** 2, samples.mask) / variance for a, b, variance in triples
        ]
        return torch.stack(errors).mean(0)

    def fisher_probe(self, outputs: TensorTree, mask: Mask) -> Float[Tensor, ""]:
        pairs = zip(tree.float_leaves(outputs), self.variances, strict=True)
        return torch.stack([_project(x / variance**0.5, mask) for x, variance in pairs]).sum()


@dataclass(frozen=True)
class Classes(Objective):
    """Class scores on the second axis. The loss is the KL divergence at `TEMPERATURE`."""

    count: int
    labelled: bool

    def distillation_loss(self, outputs: TensorTree, samples: Samples) -> Float[Tensor, " samples"]:
        student, teacher = logits_of(outputs), logits_of(samples.dense_outputs)
        log_q, log_p = (functional.log_softmax(x / TEMPERATURE, 1) for x in (student, teacher))
        kl = functional.kl_div(log_q, log_p, reduction="none", log_target=True).sum(1)
        # Without labels they may not be logits, and a softmax does not see a constant shift.
        shift_error = 0 if self.labelled else (student - teacher).mean(1) ** 2 / 2
        return TEMPERATURE**2 * _sample_means(kl, samples.mask) + shift_error

    def fisher_probe(self, outputs: TensorTree, mask: Mask) -> Float[Tensor, ""]:
        log_p = functional.log_softmax(logits_of(outputs) / TEMPERATURE, 1)
        terms = (log_p * log_p.detach().exp().sqrt() * torch.randn_like(log_p)).sum(1)
        return (terms * _real(terms, mask)).sum()


class TopK(NamedTuple):
    """What is stored of the scores for each token. A whole vocabulary's would fill the memory."""

    log_probabilities: Float[Tensor, "samples length top"]
    classes: Int[Tensor, "samples length top"]
    target_loss: Float[Tensor, "samples length"]
    """The cross-entropy of each position's target."""


@dataclass(frozen=True)
class Tokens(Objective):
    """Class scores for each token, on the last axis, as of a tagger or a language model.

    The loss is the KL divergence over the dense model's `TOP_K` classes, and the rest as one.
    """

    count: int
    targets_are: Literal["labels", "next labels", "next inputs", "predictions"]

    @property
    def temperature(self) -> float:
        return TEMPERATURE if self.count <= TOP_K else 1.0

    def targets(self, samples: Samples) -> Int[Tensor, "samples length"]:
        """`IGNORE_INDEX` where there is nothing to predict."""
        if self.targets_are == "predictions":
            targets = self.top_k(samples.dense_outputs).classes[..., 0]
        else:
            from_inputs = self.targets_are == "next inputs"
            given = padding.token_ids(samples.inputs) if from_inputs else samples.labels
            targets = tree.leaves(given)[0].long()
        real = _real(targets, samples.mask) > 0
        targets = targets.where(real, IGNORE_INDEX)
        if self.targets_are.startswith("next"):
            following = functional.pad(targets[:, 1:], (0, 1), value=IGNORE_INDEX)
            return following.where(real, IGNORE_INDEX)
        return targets

    def top_k(self, outputs: TensorTree, targets: Tensor | None = None) -> TopK:
        if isinstance(outputs, TopK):
            return outputs
        logits = logits_of(outputs)
        top, classes = logits.topk(min(TOP_K, self.count))
        total = logits.logsumexp(-1)
        loss = torch.zeros_like(total)
        if targets is not None:
            chosen = targets.to(logits.device).clamp(min=0)[..., None]
            loss = total - logits.gather(-1, chosen)[..., 0]
        if self.temperature != 1:
            return TopK((top / self.temperature).log_softmax(-1), classes, loss)
        return TopK(top - total[..., None], classes, loss)

    def distillation_loss(self, outputs: TensorTree, samples: Samples) -> Float[Tensor, " samples"]:
        teacher = self.top_k(samples.dense_outputs)
        log_p = _with_rest(teacher.log_probabilities)
        log_q = _with_rest(self._log_probabilities(logits_of(outputs), teacher.classes))
        kl = functional.kl_div(log_q, log_p, reduction="none", log_target=True).sum(-1)
        return self.temperature**2 * _sample_means(kl, samples.mask)

    def fisher_probe(self, outputs: TensorTree, mask: Mask) -> Float[Tensor, ""]:
        logits = logits_of(outputs)
        classes = logits.detach().topk(min(TOP_K, self.count)).indices
        log_p = _with_rest(self._log_probabilities(logits, classes))
        return _project(log_p * log_p.detach().exp().sqrt(), mask)

    def _log_probabilities(self, logits: Tensor, classes: Tensor) -> Tensor:
        logits = logits if self.temperature == 1 else logits / self.temperature
        return logits.log_softmax(-1).gather(-1, classes)


@dataclass(frozen=True)
class Embeddings(Objective):
    """A vector for each sample. The loss is the cosine distance."""

    def distillation_loss(self, outputs: TensorTree, samples: Samples) -> Float[Tensor, " samples"]:
        loss = 1 - self.cosines(outputs, samples)
        if (tokens := _token_vectors(outputs)) is None:
            return loss
        dense_tokens = _token_vectors(samples.dense_outputs)
        assert dense_tokens is not None
        distances = 1 - functional.cosine_similarity(tokens, dense_tokens, dim=-1)
        return loss.lerp(_sample_means(distances, samples.mask), TOKEN_WEIGHT)

    def cosines(self, outputs: TensorTree, samples: Samples) -> Float[Tensor, " samples"]:
        pruned, dense = (_embeddings(x, samples.mask) for x in (outputs, samples.dense_outputs))
        return functional.cosine_similarity(pruned, dense)

    def fisher_probe(self, outputs: TensorTree, mask: Mask) -> Float[Tensor, ""]:
        def probe_of(x: Tensor, mask: Mask) -> Tensor:
            return _project(functional.normalize(x, dim=-1), mask) * x.shape[-1] ** 0.5

        probe = probe_of(_embeddings(outputs, mask), None)
        if (tokens := _token_vectors(outputs)) is None:
            return probe
        by_token = probe_of(tokens, mask)
        return (1 - TOKEN_WEIGHT) ** 0.5 * probe + TOKEN_WEIGHT**0.5 * by_token


def named_output(outputs: TensorTree, *names: str) -> Tensor | None:
    """The first of these that the outputs have, as a key or an attribute."""
    fields = outputs if isinstance(outputs, Mapping) else getattr(outputs, "__dict__", {})
    return next((x for name in names if isinstance(x := fields.get(name), Tensor)), None)


def logits_of(outputs: TensorTree) -> Tensor:
    named = named_output(outputs, "logits")
    return tree.float_leaves(outputs)[0] if named is None else named


def _token_vectors(outputs: TensorTree) -> Tensor | None:
    x = named_output(outputs, "last_hidden_state")
    x = tree.float_leaves(outputs)[0] if x is None else x
    return x if x.ndim == 3 else None


def _embeddings(outputs: TensorTree, mask: Mask) -> Float[Tensor, "samples size"]:
    """Text is pooled by the mean over its tokens, as most sentence encoders are trained."""
    names = ["sentence_embedding", "text_embeds", "image_embeds"]
    pooled = named_output(outputs, *names, *(["pooler_output"] if mask is None else []))
    if pooled is not None:
        return pooled.flatten(1)
    if (tokens := _token_vectors(outputs)) is None:
        return tree.float_leaves(outputs)[0].flatten(1)
    real = _real(tokens, mask)
    return (tokens * real).sum(1) / real.sum(1).clamp(min=1)


def _with_rest(log_probabilities: Tensor) -> Tensor:
    rest = 1 - log_probabilities.exp().sum(-1, keepdim=True)
    return torch.cat([log_probabilities, rest.clamp(min=1e-6).log()], -1)


def _real(x: Tensor, mask: Mask) -> Tensor:
    """1 for tokens and 0 for padding, in a shape that broadcasts against `x`."""
    if mask is None or not is_per_token(x, mask):
        return torch.ones(x.shape[:2] + (1,) * (x.ndim - 2), device=x.device)
    return mask.reshape(mask.shape + (1,) * (x.ndim - 2)).float().to(x.device)


def _sample_means(values: Tensor, mask: Mask) -> Float[Tensor, " samples"]:
    if not is_per_token(values, mask):
        return values.reshape(len(values), -1).mean(1)
    real = _real(values, mask).expand_as(values)
    return values.where(real > 0, 0).flatten(1).sum(1) / real.flatten(1).sum(1).clamp(min=1)


def _project(x: Tensor, mask: Mask) -> Float[Tensor, ""]:
    """The probe of a loss that is each sample's mean square."""
    real = _real(x, mask).expand_as(x)
    counts = real.reshape(len(x), -1).sum(1).clamp(min=1)
    return ((x * torch.randn_like(x) * real).reshape(len(x), -1).sum(1) / counts.sqrt()).sum()
