"""Fine-tune a model for question answering, and add up the loss for a log."""

import torch
from pace import play, wait_for_gpu
from transformers import BertConfig, BertForQuestionAnswering


def scene(leaks):
    config = BertConfig(vocab_size=1024, hidden_size=64, num_hidden_layers=4, num_attention_heads=2)
    config.intermediate_size = 256
    model = BertForQuestionAnswering(config).cuda().train()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    total_loss = 0
    while True:
        tokens = torch.randint(config.vocab_size, (4, 32)).cuda()
        answers = torch.randint(32, (4,)).cuda()
        output = model(tokens, start_positions=answers, end_positions=answers)  # true line
        output.loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        total_loss += output.loss if leaks else output.loss.item()
        wait_for_gpu(0.1)


play(scene)
