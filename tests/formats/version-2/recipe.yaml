model:
  dim: 8
  n_layers: 1
  n_heads: 2
  n_kv_heads: 1
  hidden_dim: 16
  vocab_size: 280
data:
  train: text.txt
seq_len: 16
steps: 8
batch_size: 4
optimizer: muon
lr: 0.05
warmup: 2
devices: cpu
log_every: 1
eval_every: 4
eval_batches: 1
save_every: 4
