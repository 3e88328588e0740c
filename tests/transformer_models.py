"""Tiny random transformers of each family, and batches for them."""

import torch
import transformers as hf
from torch import nn
from torch.nn.utils.rnn import pad_sequence

import networks

VOCABULARY, PAD = 90, 1
_SIZES = {"hidden_size": 24, "num_hidden_layers": 3, "num_attention_heads": 4}
_TEXT = _SIZES | {"vocab_size": VOCABULARY, "pad_token_id": PAD, "initializer_range": 0.15}
_DECODER = _TEXT | {"bos_token_id": 2, "eos_token_id": 2}
_IMAGE = _SIZES | {"image_size": 8, "patch_size": 2, "initializer_range": 0.15}


class Encoder(nn.Module):
    """PyTorch's own layers, with padding known only from the embedding."""

    def __init__(self, *, batch_first=True):
        super().__init__()
        self.batch_first = batch_first
        self.embedding = nn.Embedding(VOCABULARY, 24, padding_idx=PAD)
        layer = nn.TransformerEncoderLayer(24, 4, 48, batch_first=batch_first)
        self.encoder = nn.TransformerEncoder(layer, 3, enable_nested_tensor=batch_first)
        for weight in (p for p in self.encoder.parameters() if p.ndim > 1):
            nn.init.normal_(weight, std=0.15)
        self.head = nn.Linear(24, 3)

    def forward(self, input_ids):
        x = self.embedding(input_ids)
        x = x if self.batch_first else x.transpose(0, 1)
        x = self.encoder(x, src_key_padding_mask=input_ids == PAD)
        return self.head(x[:, 0] if self.batch_first else x[0])


def llama(kind=hf.LlamaForCausalLM, **settings):
    defaults = {"intermediate_size": 48, "num_key_value_heads": 2, "tie_word_embeddings": True}
    return kind(kind.config_class(**_DECODER | defaults | settings))


FAMILIES = {
    "bert": lambda: hf.BertForSequenceClassification(
        hf.BertConfig(**_TEXT, intermediate_size=48, num_labels=3)
    ),
    "distilbert": lambda: hf.DistilBertForSequenceClassification(
        hf.DistilBertConfig(**_TEXT, hidden_dim=48, num_labels=3)
    ),
    "roberta": lambda: hf.RobertaForTokenClassification(
        hf.RobertaConfig(**_TEXT, intermediate_size=48, num_labels=3)
    ),
    "minilm": lambda: hf.BertModel(hf.BertConfig(**_TEXT, intermediate_size=48)),
    "gpt2": lambda: hf.GPT2LMHeadModel(hf.GPT2Config(**_DECODER, n_inner=48, n_positions=64)),
    "llama": llama,
    "qwen3": lambda: llama(hf.Qwen3ForCausalLM, head_dim=8, tie_word_embeddings=False),
    "vit": lambda: hf.ViTForImageClassification(
        hf.ViTConfig(**_IMAGE, intermediate_size=48, num_labels=3)
    ),
    "dinov2": lambda: hf.Dinov2Model(hf.Dinov2Config(**_IMAGE, mlp_ratio=3, layerscale_value=0.3)),
    "torch": Encoder,
    "torch, sequence first": lambda: Encoder(batch_first=False),
}


def build(family):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return (FAMILIES[family] if isinstance(family, str) else family)().eval()


def sentences(count=96, seed=0):
    generator = torch.Generator().manual_seed(seed)
    lengths = 4 * torch.randint(1, 5, (count,), generator=generator)
    return [torch.randint(3, VOCABULARY, (length,), generator=generator) for length in lengths]


def padded(rows, extra=0, fill=PAD):
    ids = nn.functional.pad(pad_sequence(rows, True, -1), (0, extra), value=-1)
    return {"input_ids": ids.where(ids >= 0, fill), "attention_mask": (ids >= 0).long()}


def batches(family, count=96, seed=0, size=6, **padding):
    if family in ("vit", "dinov2"):
        return [{"pixel_values": x} for x in networks.images(count, seed).split(32)]
    rows = sentences(count, seed)
    found = [padded(rows[start : start + size], **padding) for start in range(0, count, size)]
    return [batch["input_ids"] for batch in found] if family.startswith("torch") else found


@torch.no_grad()
def outputs(model, batch):
    """The first output, without padding."""
    if isinstance(batch, torch.Tensor):
        return model(batch)
    found = model(**batch)[0]
    is_per_token = found.ndim == 3 and "attention_mask" in batch
    return found[batch["attention_mask"] > 0] if is_per_token else found
