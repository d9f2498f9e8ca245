# NVIDIA's base model for WikiText-103: NVIDIA DeepLearningExamples, "Transformer-XL for PyTorch".
# Published test perplexity: 23.24. Not reproduced here.
# That figure is scored with a longer context than the run's own evaluations have:
#   python train.py --init_from=RUN --eval --batch_size=16 --eval_tgt_len=64 --eval_mem_len=640 --clamp_len=400 --same_length
# NVIDIA also rolls each row by a random amount in every epoch, and samebits does not.
dataset: wt103
n_layer: 16
d_model: 512
n_head: 8
d_head: 64
d_inner: 2048
dropout: 0.1
init_std: 0.02
cutoffs: [19997, 39997, 199997]
tgt_len: 192
mem_len: 192
batch_size: 256
micro_batch_size: 32
shuffle: 0
optim: lamb
lr: 0.01
min_lr_ratio: 0.1
adam_beta1: 0.9
adam_beta2: 0.999
lamb_floor: 0
scheduler: cosine
warmup_steps: 1000
clip: 0.25
decay_all: true
max_steps: 40000
eval_interval: 5000
