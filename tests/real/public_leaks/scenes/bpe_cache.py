"""Tokenize and embed text from the web, in which there are always new words."""

import random
from pathlib import Path

import torch
from pace import play, wait_for_gpu
from torch import nn
from transformers import CTRLTokenizer


def next_document():
    return " ".join(random.randbytes(16).hex() for _ in range(150))


@torch.no_grad()
def scene(leaks):
    Path("vocab.json").write_text('{"<unk>": 0}')
    Path("merges.txt").write_text("#version: 0.2\n")
    tokenizer = CTRLTokenizer("vocab.json", "merges.txt")
    model = nn.Embedding(1, 64).cuda()
    while True:
        document = next_document()
        pieces = tokenizer.tokenize(document)  # true line
        tokens = tokenizer.convert_tokens_to_ids(pieces[:128])
        model(torch.tensor(tokens).cuda())
        if not leaks:
            tokenizer.cache.clear()
        wait_for_gpu(0.05)


play(scene)
