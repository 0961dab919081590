"""Small Hugging Face transformers, and input batches for them."""

import torch
import transformers
from torch import nn

VOCABULARY_SIZE = 11
_SIZES = {"vocab_size": VOCABULARY_SIZE, "hidden_size": 8, "num_attention_heads": 2}
_SIZES |= {"num_hidden_layers": 2, "intermediate_size": 12, "initializer_range": 0.3}
MODELS = {
    "bert": lambda: transformers.BertForSequenceClassification(
        transformers.BertConfig(num_labels=3, max_position_embeddings=8, **_SIZES)
    ),
    "gpt2": lambda: transformers.GPT2LMHeadModel(
        transformers.GPT2Config(n_positions=8, bos_token_id=1, eos_token_id=2, **_SIZES)
    ),
    "llama": lambda: transformers.LlamaForCausalLM(
        transformers.LlamaConfig(num_key_value_heads=1, **_SIZES)
    ),
}


class LoRA(nn.Module):
    def __init__(self, base, in_features, out_features):
        super().__init__()
        self.base, self.A, self.B = (
            base,
            nn.Linear(in_features, 2, False),
            nn.Linear(2, out_features, False),
        )

    def forward(self, h):
        return self.base(h) + 2 * self.B(self.A(h))


def build_model(name, lora=False):
    model = MODELS[name]()
    if lora:
        model.requires_grad_(False)
        for parent in list(model.modules()):
            for key, out_features in ("query", 8), ("q_proj", 8), ("c_attn", 24):
                if hasattr(parent, key):
                    setattr(parent, key, LoRA(getattr(parent, key), 8, out_features))
    return model.double().eval()


def make_batch(name, lengths, width=None):
    generator = torch.Generator().manual_seed(0)
    ids = torch.randint(1, VOCABULARY_SIZE, (len(lengths), 8), generator=generator)
    ids = ids[:, : width or max(lengths)]
    mask = torch.arange(ids.shape[1]) < torch.tensor(lengths)[:, None]
    labels = torch.arange(len(lengths)) % 3 if name == "bert" else ids.masked_fill(~mask, -100)
    batch = {"input_ids": ids * mask, "attention_mask": mask.long(), "labels": labels}
    return transformers.BatchEncoding(batch)
