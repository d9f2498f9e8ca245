# Transformer-XL's base model for WikiText-103: Dai et al. 2019, "Transformer-XL: Attentive Language Models
# Beyond a Fixed-Length Context". Published test perplexity: 24.03. Not reproduced here.
# That figure is scored with a longer context than the run's own evaluations have:
#   python train.py --init_from=RUN --eval --batch_size=10 --eval_tgt_len=64 --eval_mem_len=640 --clamp_len=400 --same_length
dataset: wt103
n_layer: 16
d_model: 410
n_head: 10
d_head: 41
d_inner: 2100
dropout: 0.1
init_std: 0.02
cutoffs: [20000, 40000, 200000]
tgt_len: 150
mem_len: 150
batch_size: 60
shuffle: 0
optim: adam
lr: 2.5e-4
scheduler: cosine
warmup_steps: 0
clip: 0.25
decay_all: true
max_steps: 200000
eval_interval: 4000
