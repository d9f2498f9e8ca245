# Trains in under a minute on two CPU cores. On Tiny Shakespeare, it reaches the loss of nanoGPT's GPU recipe.
# docs/benchmarks.md measures what each main choice gains. For a longer run, raise --max_steps.
bpe: true  # so that each step reads two or three times as much text
vocab_size: 1024
n_layer: 2
d_model: 128
n_head: 2
d_head: 32
d_inner: 384
qk_norm: true
activation: relu2
token_shift: 1
layer_embeddings: true
not_tied: true
init_std: 0.05

batch_size: 64
tgt_len: 32
mem_len: 32

optim: muon
lr: 0.04
mom: 0.85
adam_beta1: 0.2  # little momentum, since an embedding's row has a gradient only when its token is in the batch
adam_beta2: 0.99
wd: 0.2
clip: 0.25
warmup_steps: 0
max_steps: 500

# If the learning rate fell to zero, a long run would overfit a small text. So it stays high,
# and a moving average of the weights takes out the noise.
min_lr_ratio: 0.375
ema: 0.97
