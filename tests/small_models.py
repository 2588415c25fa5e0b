"""Five architectures from transformers, small and with random weights."""

import torch
import transformers as hf

VOCABULARY = 96


def gpt2(layers=2):
    special = {"bos_token_id": 0, "eos_token_id": None}
    sizes = {"n_embd": 32, "n_head": 2, "n_positions": 64, "n_layer": layers, "vocab_size": VOCABULARY}
    return hf.GPT2LMHeadModel(hf.GPT2Config(**sizes, **special, initializer_range=0.2)).eval()


def llama(layers=2):
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = hf.LlamaConfig(
        **sizes, num_hidden_layers=layers, vocab_size=VOCABULARY, eos_token_id=None, initializer_range=0.2
    )
    return hf.LlamaForCausalLM(config).eval()


def distilbert(layers=1, hidden=48):
    sizes = {"dim": 32, "hidden_dim": hidden, "n_heads": 2, "n_layers": layers, "max_position_embeddings": 64}
    noise = dict.fromkeys(("dropout", "attention_dropout", "seq_classif_dropout"), 0.0)
    config = hf.DistilBertConfig(**sizes, **noise, vocab_size=VOCABULARY, initializer_range=0.2)
    return hf.DistilBertForSequenceClassification(config).eval()


def vit(layers=1):
    sizes = {
        "hidden_size": 32,
        "intermediate_size": 48,
        "num_attention_heads": 2,
        "num_hidden_layers": layers,
    }
    config = hf.ViTConfig(**sizes, image_size=32, patch_size=8, initializer_range=0.2)
    return hf.ViTForImageClassification(config).eval()


def resnet():
    model = hf.ResNetForImageClassification(hf.ResNetConfig(embedding_size=8, hidden_sizes=[16], depths=[2]))
    model(torch.randn(4, 3, 32, 32))  # so that the running statistics are not 0 and 1
    return model.eval()


def sentences(batch=2, length=12):
    """The last is padded."""
    mask = torch.ones(batch, length, dtype=torch.int64)
    mask[-1, -3:] = 0
    return {"input_ids": torch.randint(VOCABULARY, (batch, length)), "attention_mask": mask}


def images():
    return {"pixel_values": torch.randn(2, 3, 32, 32)}


def gradients(model, batch):
    """The loss, and the gradient of each parameter."""
    model.zero_grad()
    loss = model(**batch).loss
    loss.backward()
    return loss.detach(), [parameter.grad for parameter in model.parameters()]
