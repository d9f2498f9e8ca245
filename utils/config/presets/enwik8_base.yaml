# Transformer-XL's 12-layer model for enwik8: Dai et al. 2019, "Transformer-XL: Attentive Language Models
# Beyond a Fixed-Length Context". Published: 1.06 bits per character. Not reproduced here.
# That figure is scored with a longer context than the run's own evaluations have:
#   python train.py --init_from=RUN --eval --batch_size=10 --eval_tgt_len=80 --eval_mem_len=2100 --clamp_len=820 --same_length
dataset: enwik8
n_layer: 12
d_model: 512
n_head: 8
d_head: 64
d_inner: 2048
dropout: 0.1
init_std: 0.02
tgt_len: 512
mem_len: 512
batch_size: 22
shuffle: 0
optim: adam
lr: 2.5e-4
scheduler: cosine
warmup_steps: 0
clip: 0.25
decay_all: true
max_steps: 400000
eval_interval: 4000
