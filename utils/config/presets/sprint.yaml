# A small model that trains in seconds on a laptop's CPU. For a longer run, raise --max_steps.
#
# Nats per byte on Tiny Shakespeare, from `python -m benchmarks.recipes DATA --tables sprint`: means of two seeds,
# which differ by about 0.01, with --no_init_by_name and --eval_rows=0.
#   1.867  as it is                 1.881  --no_not_tied
#   1.964  --token_shift=0          1.857  --attn_type=relative
#   1.870  --no_qk_norm             2.076  --optim=adamw --lr=0.005
#   1.884  --activation=relu        1.883  --zero_init, which helps only a deeper model
n_layer: 2
d_model: 64
n_head: 2
attn_type: rotary  # no better in a step than relative positions, but it runs on torch's fused attention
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
