# A small model that trains in seconds on a laptop's CPU. docs/benchmarks.md measures what each choice gains.
# For a longer run, raise --max_steps.
n_layer: 2
d_model: 64
n_head: 2
attn_type: 4  # rotary
qk_norm: true
activation: relu2
token_shift: 2
not_tied: true
init_std: 0.06

# Many short rows make a more varied batch than a few long ones. Memory supplies the context.
batch_size: 64
tgt_len: 16
mem_len: 16
shuffle: 0

optim: muon
lr: 0.055
mom: 0.8
adam_beta2: 0.9
wd: 0.05
decay_all: true
clip: 0.25
warmup_steps: 0
max_steps: 185
