"""Models of transformers, and what fine-tunes them: adapters, quantised layers, ReLoRA and chats."""
