"""Call generate() on a small, randomly initialised Llama-style decoder. One call is a step."""

import hashlib

import torch
from transformers import LlamaConfig, LlamaForCausalLM

VOCAB, PROMPT, NEW_TOKENS = 2048, 16, 16


def build():
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=VOCAB,
        hidden_size=128,
        intermediate_size=384,
        num_hidden_layers=4,
        num_attention_heads=4,
        num_key_value_heads=2,
        max_position_embeddings=128,
        bos_token_id=1,
        eos_token_id=None,
        pad_token_id=0,
    )
    model = LlamaForCausalLM(config).eval()
    digest = hashlib.sha256()

    def step():
        prompt = torch.randint(2, VOCAB, (1, PROMPT))
        output = model.generate(
            prompt,
            attention_mask=torch.ones_like(prompt),
            max_new_tokens=NEW_TOKENS,
            do_sample=False,
            output_logits=True,
            return_dict_in_generate=True,
        )
        digest.update(output.sequences.numpy().tobytes())
        digest.update(output.logits[-1].numpy().tobytes())

    def checksum():
        return digest.hexdigest()[:16]

    return step, checksum
