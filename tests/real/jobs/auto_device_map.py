"""Load a model of 8 GiB with `device_map="auto"`, which leaves on disk what does not fit."""

import json
import struct
from pathlib import Path

import torch
from talk import pause
from transformers import AutoModelForCausalLM, LlamaConfig


def write_checkpoint(folder):
    """Write the weights as one hole in a file, which takes no disk."""
    config = LlamaConfig(
        num_hidden_layers=80, hidden_size=2048, intermediate_size=5632, vocab_size=256, dtype="float16"
    )
    config.save_pretrained(folder)
    with torch.device("meta"):
        weights = AutoModelForCausalLM.from_config(config).state_dict()
    index = {}
    end = 0
    for name, weight in weights.items():
        index[name] = {"dtype": "F16", "shape": weight.shape, "data_offsets": [end, end + weight.nbytes]}
        end += weight.nbytes
    header = json.dumps(index).encode()
    header += b" " * (-len(header) % 8)
    with (folder / "model.safetensors").open("wb") as file:
        file.write(struct.pack("<Q", len(header)) + header)
        file.truncate(file.tell() + end)


write_checkpoint(Path("checkpoint"))
model = AutoModelForCausalLM.from_pretrained("checkpoint", device_map="auto", offload_folder="offloaded")
pause(places=sorted(set(map(str, model.hf_device_map.values()))))
