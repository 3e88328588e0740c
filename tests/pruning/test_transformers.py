"""Heads, MLP units and blocks, in tiny random models of each family."""

import copy
import dataclasses
import weakref

import numpy as np
import onnxruntime
import pytest
import torch
import transformers as hf
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import surefoot
from surefoot.pruning import attention
from surefoot.pruning.context import PruningContext
from surefoot.pruning.counting import model_stats
from surefoot.pruning.masks import MaskedModel
from surefoot.pruning.pipeline import REPAIR_MARGIN, Pipeline
from surefoot.pruning.search import Allocator, WidthSearch

from networks import Net, make_context, params, prune, same_weights
from transformer_models import FAMILIES, batches, build, llama, outputs, padded, sentences

pytestmark = pytest.mark.filterwarnings("ignore:The PyTorch API of nested", "ignore:The model has")
METRICS = {"minilm": "cosine", "dinov2": "cosine"} | dict.fromkeys(
    ["gpt2", "llama", "qwen3"], "perplexity"
)


def error(model, dense, family):
    (batch,) = batches(family, 32, seed=1, size=32)
    return (outputs(model, batch) - outputs(dense, batch)).square().mean()


@pytest.mark.parametrize("family", FAMILIES)
def test_heads_units_and_blocks_are_cut_counted_and_loaded_again(family):
    dense = build(family)
    context = make_context(dense, batches(family, 48))
    kinds = [group.kind for group in context.groups if group.kind != "channels"]
    assert kinds == ["heads", "units"] * 3 + ["blocks"]
    assert context.task.metric == METRICS.get(family, "agreement")
    widths = np.array([{"heads": 2, "blocks": 2}.get(g.kind, 10) for g in context.groups])
    with torch.no_grad():
        repaired = context.prune_and_repair(widths, full=True)
        counted = context.count(context.finalized(repaired, widths))
        assert context.budget.costs(widths).tolist() == [counted.params, counted.macs]
        losses = [
            context.task.losses_on(m, context.held_out).mean()
            for m in (repaired, context.prune(widths))
        ]
    assert losses[0] < losses[1]


def test_a_repair_holds_the_hidden_units_of_one_mlp_and_not_those_of_the_dense_model():
    def record(layer, inputs):
        if width := getattr(layer, "in_features", None):
            seen.append(weakref.ref(inputs[0]))
            alive = [x.shape[-1] for ref in seen if (x := ref()) is not None]
            held.add((width, alive.count(dense_units), alive.count(units)))

    seen, held, dense_units, units, chunks = [], set(), 72, 10, 5
    context = make_context(build("dinov2"), batches("dinov2", 48))
    context.task = dataclasses.replace(context.task, chunk_size=4)
    context._calibration_size = 4 * chunks
    widths = np.array([units if g.kind == "units" else g.size for g in context.groups])
    with torch.no_grad(), nn.modules.module.register_module_forward_pre_hook(record):
        context.prune_and_repair(widths, full=True)
    assert max(dense for _, dense, _ in held) <= 2  # This chunk's, and the one before's.
    assert max(pruned for _, _, pruned in held) == chunks
    assert {width for width, _, pruned in held if pruned} == {units}


@pytest.mark.parametrize("family", ["distilbert", "gpt2", "llama", "dinov2", "torch"])
def test_a_budget_that_needs_fewer_blocks_gives_a_model_that_saves_and_loads(family):
    dense = build(family)
    result = prune(dense, batches(family, 48), macs=0.3, min_ratio=0.3, search="sensitivity")
    *_, (before, _, depth) = result.report.widths.values()
    assert (before, result.report.macs <= 0.3) == (3, True)
    assert depth < 3
    assert params(result.model) == result.report.pruned.params
    assert same_weights(dense, build(family))
    result.save("small.safetensors")
    loaded = [surefoot.pruning.load("small.safetensors", dense)]
    if family != "torch":
        result.save_pretrained("small")
        loaded.append(surefoot.pruning.from_pretrained("small"))
    for model in loaded:
        assert type(model) is type(dense)
        assert error(model, result.model, family) < 1e-10


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_with_hf_compatible_plain_transformers_loads_it_and_generates_with_a_cache(family):
    result = prune(build(family), batches(family, 48), macs=0.35, hf_compatible=True)
    result.save_pretrained("small")
    plain = hf.AutoModelForCausalLM.from_pretrained("small")
    assert same_weights(plain, result.model)
    assert params(plain) < 0.6 * params(build(family))
    options = {"max_new_tokens": 6, "do_sample": False} | padded(sentences(1))
    expected = plain.generate(**options, use_cache=False)
    assert plain.generate(**options).equal(expected)
    assert result.model.generate(**options).equal(expected)
    kept = {name.rpartition(".")[2] for name in result.report.widths}
    assert kept == ({"c_fc", "h"} if family == "gpt2" else {"self_attn", "gate_proj", "layers"})


def test_a_folder_of_other_shapes_is_refused_by_plain_transformers_and_can_be_pruned_again():
    first = prune(build("bert"), batches("bert", 48), macs=0.6).model
    first.save_pretrained("first")  # As a Trainer would.
    with pytest.raises(RuntimeError, match="mismatch"):
        hf.AutoModelForSequenceClassification.from_pretrained("first")
    second = prune(surefoot.pruning.from_pretrained("first"), batches("bert", 48), macs=0.7)
    second.save_pretrained("second")
    assert same_weights(surefoot.pruning.from_pretrained("second"), second.model)
    assert params(second.model) < params(first)


def test_a_model_that_would_not_load_as_it_is_is_not_saved():
    result = prune(build("llama"), batches("llama", 24), params=0.8)
    result.model.model.norm.forward = lambda x: 2 * x
    with pytest.raises(surefoot.SurefootError, match="gives other outputs"):
        result.save_pretrained("small")
    with pytest.raises(surefoot.SurefootError, match="has no config"):
        surefoot.pruning.from_pretrained("small")


@pytest.mark.parametrize("family", ["bert", "llama"])
def test_padding_is_in_no_statistic(family):
    def result(**padding):
        data = batches(family, 48, **padding)
        return prune(build(family), data, macs=0.5, search="sensitivity")

    tight, loose = result(size=1), result(size=48, extra=9, fill=7)
    assert loose.report.widths == tight.report.widths
    assert loose.report.pruned.macs == tight.report.pruned.macs
    assert loose.report.accuracy_after == pytest.approx(tight.report.accuracy_after, rel=1e-4)
    assert error(loose.model, tight.model, family) < 1e-8


def test_padding_that_cannot_be_trimmed_is_masked():
    def left_padded(fill):
        batch = padded([row.flip(0) for row in sentences(48)], fill=fill)
        return [{key: x.flip(1) for key, x in batch.items()}]

    models = [prune(build("llama"), left_padded(fill), macs=0.5).model for fill in (1, 7)]
    (batch,) = left_padded(7)
    result = prune(build("llama"), [(tuple(batch.values()),)], macs=0.5)
    assert error(*models, "llama") + error(models[0], result.model, "llama") < 1e-8
    assert result._task.example.length < batch["input_ids"].shape[1]  # So ONNX's length is free.
    with pytest.raises(surefoot.SurefootError, match="look like an attention mask"):
        prune(build("llama"), [tuple(batch.values())], macs=0.5)


def test_a_lone_sequence_may_be_squeezed_and_a_model_may_lack_its_pooler():
    dense = build(lambda: hf.BertModel(build("minilm").config, add_pooling_layer=False))
    data = [padded([*sentences(23), torch.arange(3, 33)])]
    options = {"forward": lambda model, x: model(**x)[0][:, :1].squeeze(), "metric": "cosine"}
    result = prune(dense, data, macs=0.6, validation=data, **options)
    result.save_pretrained("small")
    assert same_weights(surefoot.pruning.from_pretrained("small"), result.model)


def test_unlike_blocks_stay_and_fused_grouped_queries_leave_the_mlps_to_prune():
    sizes = {
        "d_model": 24,
        "d_kv": 6,
        "d_ff": 48,
        "num_layers": 2,
        "num_heads": 4,
        "vocab_size": 90,
    }
    t5 = make_context(build(lambda: hf.T5EncoderModel(hf.T5Config(**sizes))), batches("t5", 12))
    assert t5.skipped["encoder.block"] == "its blocks are not all of one kind"
    phi = make_context(build(lambda: llama(hf.Phi3ForCausalLM)), batches("phi", 12))
    assert [group.kind for group in phi.groups if group.kind != "heads"] == ["units"] * 3 + [
        "blocks"
    ]


@pytest.mark.parametrize("labels", ["none", "repeated", "shifted"])
def test_perplexity_is_that_of_transformers_own_loss(labels):
    dense, batch = build("gpt2"), padded(sentences(12, 1))
    repeated = batch["input_ids"].where(batch["attention_mask"] > 0, -100)
    shifted = nn.functional.pad(repeated[:, 1:], (0, 1), value=-100)
    given = (
        batch
        | {"none": {}, "repeated": {"labels": repeated}, "shifted": {"labels": shifted}}[labels]
    )
    result = prune(dense, [given], macs=0.8, validation=[given], repair="none")
    for model, metrics in ((dense, result.report.dense), (result.model, result.report.pruned)):
        expected = model(**batch, labels=repeated).loss.exp().item()
        assert metrics.accuracy == pytest.approx(expected, rel=1e-4)
        assert metrics.interval[0] < expected < metrics.interval[1]


def test_token_accuracy_counts_labelled_tokens_and_cosine_is_of_mean_pooled_embeddings():
    batch = padded(sentences(24, 1))
    real = batch["attention_mask"] > 0
    labels = (batch["input_ids"] % 3).where(real & (batch["input_ids"] % 5 > 0), -100)
    data = [batch | {"labels": labels}]
    result = prune(build("roberta"), data, macs=0.6, validation=data)
    right = (result.model(**batch).logits.argmax(2) == labels)[labels >= 0]
    assert result.report.metric == "token accuracy"
    assert result.report.accuracy_after == pytest.approx(right.float().mean().item())

    result = prune(dense := build("minilm"), [batch], macs=0.4, validation=[batch])
    pooled = ((model(**batch)[0] * real[..., None]).sum(1) for model in (dense, result.model))
    expected = nn.functional.cosine_similarity(*pooled).mean().item()
    assert result.report.accuracy_after == pytest.approx(expected, abs=1e-5)


def test_a_users_score_gets_all_sequences_padded_to_one_length():
    def score(outputs, labels):
        return (outputs.logits.argmax(2) == labels)[labels >= 0].float().mean()

    data = batches("roberta", 24)
    data = [b | {"labels": (b["input_ids"] % 3).where(b["attention_mask"] > 0, -100)} for b in data]
    own, built_in = (prune(build("roberta"), data, macs=0.6, score=s).report for s in (score, None))
    assert own.accuracy_after == pytest.approx(built_in.accuracy_after)
    assert own.pruned.interval[0] < own.accuracy_after < own.pruned.interval[1]


@pytest.mark.parametrize("family", ["gpt2", "llama", "vit"])
def test_macs_are_those_of_pytorchs_counter_on_eager_attention(family):
    model, batch = build(family), batches(family, 4, size=4)[0]
    ours = model_stats(model, lambda model: model(**batch), 4).macs
    model.set_attn_implementation("eager")
    with FlopCounterMode(display=False) as counter:
        model(**batch)
    assert ours == counter.get_total_flops() // 8


@pytest.mark.parametrize("family", ["llama", "torch, sequence first"])
@torch.no_grad()
def test_a_mask_gives_each_sample_the_loss_of_its_own_fitted_model(family):
    context = make_context(build(family), batches(family, 48))
    samples = max(context.search_set.buckets, key=lambda bucket: bucket.size).first(3)
    ratios = np.random.default_rng(0).random((3, len(context.groups)))
    widths = context.budget.fit_many(np.column_stack([ratios[:, :-1], [0.7] * 3]), 0.4)
    expected = []
    for index, row in enumerate(widths):
        model = context.prune(row)
        for name, fit in context.importance.fits.items():
            fit.write_to(model.get_submodule(name))
        found = context.task.run(model, samples.inputs)
        expected.append(context.task.sample_losses(found, samples)[index])
    np.testing.assert_allclose(MaskedModel(context).losses(samples, widths), expected, rtol=1e-3)


@pytest.mark.parametrize("search", ["sensitivity", "agent"])
def test_the_budget_goes_to_the_block_that_matters(search):
    dense = build("minilm")
    for layer in dense.encoder.layer[1:]:
        layer.output.dense.weight.data *= 0.01
        layer.attention.output.dense.weight.data *= 0.01
    options = {
        "search": search,
        "agent_updates": 3,
        "candidates": 2,
        "structures": ("channels", "heads"),
    }
    report = prune(dense, batches("minilm"), macs=0.55, **options).report
    heads, units, *_ = (pruned / whole for whole, _, pruned in report.widths.values())
    assert (heads, units) == (1, 1)
    assert 1 - report.accuracy_after < (1 - report.uniform.accuracy) / 20


def test_the_agent_starts_where_sensitivity_ends():
    starts = []
    for method in ("sensitivity", "agent"):
        context = make_context(build("minilm"), batches("minilm"), macs=0.55, search=method)
        search = WidthSearch(context, Allocator(context))
        with torch.no_grad():
            while not search.finished and not search.trials:
                search.step(1.0)
        starts.append([trial.widths for trial in search.starts])
    assert starts[0] == starts[1]
    assert [widths[-1] for widths in starts[0][:2]] == [3, 2]


@pytest.mark.parametrize("resumed", [False, True])
@pytest.mark.parametrize(
    ("losses", "margin", "wins"),
    # Student's t for four samples is 3.182, and the differences' standard errors are 0.5 and 0.05.
    [([1, 2, 3, 2], 1.591, False), ([0.8, 1.8, 2.8, 3.6], 0.1591, True)],
)
def test_a_proposal_replaces_the_start_only_if_it_is_significantly_better(
    monkeypatch, losses, margin, wins, resumed
):
    context = make_context(build("minilm"), batches("minilm"), macs=0.55, search="agent")
    allocator = Allocator(context)
    start, proposal = context.budget.fit(allocator.ratios()), context.budget.uniform_ratios()
    widths = context.budget.fit(proposal)
    assert not np.array_equal(start, widths)
    known = {tuple(start): [1, 2, 3, 4], tuple(widths): losses}
    monkeypatch.setattr(context, "trial_losses", lambda x: np.array(known.get(tuple(x), [9.0] * 4)))
    monkeypatch.setattr(WidthSearch, "_propose", lambda *_: proposal)
    search = WidthSearch(context, allocator)
    while not search.trials:
        search.step(1.0)
        if resumed:
            saved, search = search.to_checkpoint(), WidthSearch(context, allocator)
            search.restore(saved)
    assert search.trials[0].margin == pytest.approx(margin, rel=1e-3)
    np.testing.assert_array_equal(search.widths(), widths if wins else start)


@pytest.mark.parametrize(
    ("two_blocks", "one_block", "depth"),
    [
        ([1, 2, 3, 2], [0, 0, 0, 0], 3),
        ([0.8, 1.8, 2.8, 3.6], [0.8, 1.8, 2.8, 3.5], 2),
        ([0.8, 1.8, 2.8, 3.6], [0.7, 1.7, 2.7, 3.5], 1),
    ],
)
def test_a_block_is_removed_only_if_that_is_significantly_better(
    monkeypatch, two_blocks, one_block, depth
):
    context = make_context(build("minilm"), batches("minilm"), macs=0.55, search="sensitivity")
    by_depth = {3: [1, 2, 3, 4], 2: two_blocks, 1: one_block}
    monkeypatch.setattr(context, "trial_losses", lambda widths: np.array(by_depth[widths[-1]]))
    search = WidthSearch(context, Allocator(context))
    while not search.finished:
        search.step(0.0)
    assert search.widths()[-1] == depth


@pytest.mark.parametrize(("spare_repairs", "size"), [(0, 8), (1.5, 20), (100, 30)])
def test_spare_time_enlarges_the_calibration_set_of_the_result(monkeypatch, spare_repairs, size):
    def spare_seconds(pipeline):
        if not pipeline._search.finished:
            return 60.0
        return (spare_repairs + 0.01) * REPAIR_MARGIN * pipeline._repair_seconds

    def calibration_set(context, *, full):
        samples = original(context, full=full)
        sizes.extend([samples.size] * full)
        return samples

    sizes, original = [], PruningContext._calibration_set
    monkeypatch.setattr(PruningContext, "_calibration_set", calibration_set)
    monkeypatch.setattr(PruningContext, "_calibration_size", 8)
    monkeypatch.setattr(PruningContext, "_max_calibration", 30)
    monkeypatch.setattr(Pipeline, "_spare_seconds", spare_seconds)
    report = prune(build("minilm"), batches("minilm", 48), macs=0.55, search="sensitivity").report
    assert (sizes[0], sizes[-1]) == (8, size)
    assert any(f"repaired on {size} samples" in note for note in report.notes) == (size > 8)


@pytest.mark.parametrize("batch_first", [True, False])
@pytest.mark.parametrize("need_weights", [True, False])
def test_unpacked_attention_equals_pytorchs(batch_first, need_weights):
    torch.manual_seed(0)
    packed = nn.MultiheadAttention(8, 2, kdim=5, vdim=6, batch_first=batch_first)
    nn.init.normal_(packed.in_proj_bias)
    inputs = [torch.randn(3, length, size) for length, size in ((4, 8), (7, 5), (7, 6))]
    inputs = inputs if batch_first else [x.transpose(0, 1) for x in inputs]
    masks = {"attn_mask": torch.randn(6, 4, 7), "key_padding_mask": torch.randn(3, 7)}
    options = masks | {"need_weights": need_weights}
    found = attention.MultiheadAttention(packed)(*inputs, **options)
    torch.testing.assert_close(found, packed(*inputs, **options))


class Rotary(nn.Module):
    """Attention under names that say nothing, with the splits and joins of rotary embeddings."""

    def __init__(self):
        super().__init__()
        self.a, self.b, self.c, self.d = (nn.Linear(32, 32) for _ in range(4))

    def forward(self, x):
        def rotated(y):
            return y + torch.cat([-y[..., 4:], y[..., :4]], -1)

        q, k, v = (f(x).view(*x.shape[:2], 4, 8).transpose(1, 2) for f in (self.a, self.b, self.c))
        mixed = (rotated(q) @ rotated(k).mT).softmax(-1) @ v
        return x + self.d(mixed.transpose(1, 2).reshape(x.shape))


def test_attention_that_is_not_recognised_is_left_alone_and_hangs_nothing(monkeypatch):
    monkeypatch.setattr("surefoot.pruning.dependencies.MAX_INDICES", 50_000)
    torch.manual_seed(0)
    tail = nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 3)
    model = nn.Sequential(nn.Linear(4, 32), Rotary(), Rotary(), *tail)
    report = prune(model, [torch.randn(64, 5, 4)], params=0.95).report
    assert list(report.widths) == ["3"]
    assert {"0", "1", "1.a", "2.d"} <= report.left_alone.keys()


def test_attention_that_needs_its_width_keeps_its_heads_and_says_why():
    def wiring(n, x):
        q, k, v = n.qkv(x).reshape(*x.shape[:2], 3, 4, 4).permute(2, 0, 3, 1, 4)
        x = x + n.out(
            nn.functional.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)
        )
        return x + n.down(n.up(x).relu())

    torch.manual_seed(0)
    sizes = {"qkv": (16, 48), "out": (16, 16), "up": (16, 64), "down": (64, 16)}
    block = Net(wiring, num_heads=4, **{name: nn.Linear(*size) for name, size in sizes.items()})
    report = prune(nn.Sequential(block), [torch.randn(64, 5, 16)], params=0.7).report
    assert list(report.widths) == ["0.up"]
    assert "the narrower model raises" in report.left_alone["0"]


def test_ignoring_a_layer_keeps_it_and_its_block_and_fine_tuning_leaves_embeddings():
    dense = build("llama").bfloat16()
    options = {"ignore": "*.1.self_attn", "finetune_seconds": 0.3}
    result = prune(dense, batches("llama", 48), macs=0.7, **options)
    assert "ignored" in result.report.left_alone["model.layers"]
    assert result.model.model.layers[1].self_attn.q_proj.out_features == 24
    assert result.model.lm_head.weight is result.model.model.embed_tokens.weight
    assert result.model.lm_head.weight.equal(dense.lm_head.weight)
    assert result.model.dtype == torch.bfloat16


def test_an_interrupted_run_on_text_resumes_to_the_same_model():
    options = {"macs": 0.5, "search": "sensitivity"}
    whole = prune(build("bert"), batches("bert", 48), **options)
    prune(build("bert"), batches("bert", 48), **options, out="run", callback=lambda *_: True)
    again = surefoot.resume("run", model=build("bert"), batches=batches("bert", 48, size=4)[::-1])
    assert again.report.widths == whole.report.widths
    assert error(again.model, whole.model, "bert") < 1e-8


@pytest.mark.parametrize(
    ("family", "options", "message"),
    [
        ("bert", {"metric": "perplexity"}, "needs class scores for each token.*Choose from agree"),
        ("bert", {"metric": "cosine", "score": len}, "Give one of them"),
        ("torch", {"hf_compatible": True}, "needs a Hugging Face model"),
        ("bert", {"structures": ()}, "hold one or more"),
        ("bert", {"macs": 0.02, "hf_compatible": True}, "turn off hf_compatible"),
    ],
)
def test_what_cannot_be_done_is_refused_before_the_work(family, options, message):
    with pytest.raises(surefoot.SurefootError, match=message):
        prune(build(family), batches(family, 12), **{"macs": 0.5} | options)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama", "torch"])
def test_onnx_keeps_the_inputs_names_and_takes_any_length(family):
    result = prune(build(family), batches(family, 48), macs=0.5)
    assert result.export("small.onnx") < 1e-4
    batch = padded(sentences(5, 2), extra=7)
    feed = {"input": batch["input_ids"]} if family == "torch" else batch
    session = onnxruntime.InferenceSession("small.onnx")
    (found,) = session.run(None, {key: x.numpy() for key, x in feed.items()})
    found = found if family == "torch" else found[batch["attention_mask"].numpy() > 0]
    expected = outputs(copy.deepcopy(result.model), feed.get("input", batch))
    np.testing.assert_allclose(found, expected, atol=1e-4)
