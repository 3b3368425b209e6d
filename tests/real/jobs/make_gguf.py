"""Write a Llama model of zeroes, with little in its weights and a context that no host has the memory for."""

import sys

import gguf
import numpy

LAYERS = 32
HEADS = 8
HEAD_WIDTH = 128
WIDTH = 64
# Each token takes 128 KiB of cache, as in Llama 3 8B, so this is 128 GiB.
CONTEXT_TOKENS = 1 << 20
TOKENS = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
TOKEN_TYPES = [gguf.TokenType.UNKNOWN, gguf.TokenType.CONTROL, gguf.TokenType.CONTROL, *[gguf.TokenType.BYTE] * 256]

writer = gguf.GGUFWriter(sys.argv[1], "llama")
writer.add_context_length(CONTEXT_TOKENS)
writer.add_block_count(LAYERS)
writer.add_embedding_length(WIDTH)
writer.add_feed_forward_length(WIDTH)
writer.add_head_count(HEADS)
writer.add_key_length(HEAD_WIDTH)
writer.add_value_length(HEAD_WIDTH)
writer.add_layer_norm_rms_eps(1e-5)
writer.add_tokenizer_model("llama")
writer.add_token_list(TOKENS)
writer.add_token_types(TOKEN_TYPES)

norm = numpy.zeros(WIDTH, numpy.float32)
square = numpy.zeros((WIDTH, WIDTH), numpy.float16)
to_heads = numpy.zeros((HEADS * HEAD_WIDTH, WIDTH), numpy.float16)
writer.add_tensor("token_embd.weight", numpy.zeros((len(TOKENS), WIDTH), numpy.float16))
writer.add_tensor("output_norm.weight", norm)
for layer in range(LAYERS):
    for name in ("attn_norm", "ffn_norm"):
        writer.add_tensor(f"blk.{layer}.{name}.weight", norm)
    for name in ("attn_q", "attn_k", "attn_v"):
        writer.add_tensor(f"blk.{layer}.{name}.weight", to_heads)
    writer.add_tensor(f"blk.{layer}.attn_output.weight", to_heads.reshape(WIDTH, -1))
    for name in ("ffn_gate", "ffn_up", "ffn_down"):
        writer.add_tensor(f"blk.{layer}.{name}.weight", square)

writer.write_header_to_file()
writer.write_kv_data_to_file()
writer.write_tensors_to_file()
writer.close()
