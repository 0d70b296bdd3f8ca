objective: sft
init_from: /elsewhere/start
tokenizer_kind: bpe
model:
  embedding_scale: 1.0
  dropout: 0.0
  attention: fused
data:
  train:
  - /elsewhere/chats.jsonl
  documents: auto
  packing: false
  skip_bad: false
lora:
  rank: 2
  dropout: 0.0
seq_len: 64
steps: 8
batch_size: 2
seed: 0
optimizer: adamw
lr: 0.02
min_lr: 0.0
warmup: 0.05
schedule: cosine
weight_decay: 0.1
grad_clip: 1.0
trainer: companion
backend: fsdp
offload_optimizer: false
devices: cpu
dtype: auto
tuned: true
compile: false
cuda_graphs: false
activation_checkpointing: false
log_every: 1
eval_every: 0
eval_batches: 20
save_every: 4
keep_checkpoints: 3
