"""Embed documents one at a time."""

import torch
from pace import play, wait_for_gpu
from transformers import BertConfig, BertModel


def scene(leaks):
    config = BertConfig(vocab_size=1024, hidden_size=128, num_hidden_layers=2, num_attention_heads=2)
    config.intermediate_size = 512
    model = BertModel(config).cuda().eval()
    embeddings = []
    while True:
        tokens = torch.randint(config.vocab_size, (1, 128)).cuda()
        with torch.set_grad_enabled(leaks):
            output = model(tokens)  # true line
        if leaks:
            embeddings.append(output.pooler_output)
        else:
            output.pooler_output.cpu().numpy().tofile("embedding")
        wait_for_gpu(0.4)


play(scene)
