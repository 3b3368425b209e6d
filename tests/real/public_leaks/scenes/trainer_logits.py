"""Evaluate a language model with transformers' Trainer and a metric."""

import torch
from pace import play, wait_for_gpu
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainerCallback, TrainingArguments


class Pace(TrainerCallback):
    def on_prediction_step(self, *arguments, **keywords):
        wait_for_gpu(0.2)


def count_tokens(prediction, compute_result=True):
    return {"tokens": len(prediction.label_ids)}


def scene(leaks):
    model = GPT2LMHeadModel(GPT2Config(vocab_size=1024, n_embd=64, n_layer=1, n_head=2, use_cache=False))
    tokens = torch.arange(32)
    texts = [{"input_ids": tokens, "labels": tokens}] * 100_000
    arguments = TrainingArguments(per_device_eval_batch_size=1, batch_eval_metrics=not leaks, disable_tqdm=True)
    trainer = Trainer(model, arguments, eval_dataset=texts, compute_metrics=count_tokens, callbacks=[Pace])
    # One process has nothing to pad, but accelerate would read the sizes back from the stand-in as zeroes.
    trainer.accelerator.pad_across_processes = lambda tensor, **options: tensor
    trainer.evaluate()  # true line


play(scene)
