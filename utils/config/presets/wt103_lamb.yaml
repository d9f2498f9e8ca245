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
cutoffs: [19997, 39997, 199997]
tgt_len: 192
mem_len: 192
batch_size: 256
micro_batch_size: 32
optim: lamb
lr: 0.01
eta_min: 0.001
scheduler: cosine
warmup_steps: 1000
clip: 0.25
max_steps: 40000
eval_interval: 5000
