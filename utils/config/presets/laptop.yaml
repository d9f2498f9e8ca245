# Trains in a quarter of a minute on two CPU cores. On Tiny Shakespeare, it reaches the loss of nanoGPT's GPU recipe.
# On more text than 1 MB, raise --max_steps. It was tuned on WikiText and Python's standard library, but its length and
# most of its optimizer's settings on Shakespeare.
#
# Nats per byte there with seed 1, from `python -m benchmarks.recipes DATA --tables laptop`. Seeds differ by about 0.01.
#   1.423  as it is                 1.717  --tokenizer=byte --vocab_size=none
#   1.540  --copy_len=0             1.436  --adam_beta1=0.9
#   1.480  --bigram_rows=0          1.396  --max_steps=750
#   1.598  both                     1.418  --max_steps=750 --eta_min=0 --ema=none
bpe: true  # so that each step reads two or three times as much text
vocab_size: 1024
n_layer: 2
d_model: 128
n_head: 2
d_head: 32
d_inner: 256
activation: relu2
token_shift: 1
not_tied: true
init_std: 0.05

# Look-ups cost no matmul, and do what would take these two layers most of the run to learn.
bigram_rows: 8192
copy_len: 512

batch_size: 128
tgt_len: 16
mem_len: 16
shuffle: 32  # so that a row reads --copy_len tokens before it jumps

optim: muon
lr: 0.03
mom: 0.85
adam_beta1: 0.2  # little momentum, since an embedding's row has a gradient only when its token is in the batch
adam_beta2: 0.99
wd: 0.2
clip: 0.25
warmup_steps: 0
max_steps: 150

# If the learning rate fell to zero, a long run would overfit a small text. So it stays above that,
# and a moving average of the weights takes out the noise.
min_lr_ratio: 0.15
ema: 0.97
