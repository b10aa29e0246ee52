# `chains` with sixteen operations and sixteen slots.
model:
  backbone: distilbert/distilgpt2
  num_slots: 16
  bottleneck: masked
  slot_scale: 16
  max_new_tokens: 104
  learning_rate: 1.0e-3
  lora:
    rank: 32
data:
  source: chains
  chains:
    depth: 16
  target: answer
  batch_size: 32
trainer:
  devices: 1
  default_root_dir: runs/chains_deep
  max_steps: 3000
  val_check_interval: 100
  check_val_every_n_epoch: null
