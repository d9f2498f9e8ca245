"""The models: Transformer-XL and its parts, and sampling from it."""
