# `chains` with sixteen operations and sixteen slots.
model:
  backbone: distilbert/distilgpt2
  num_slots: 16
  bottleneck: masked
  slot_scale: 16
  learning_rate: 5.0e-4  # at 1e-3, the slots collapse before the last has learned
  lora:
    rank: 32
  loss:  # the default weights have not been run at this depth
    lambda_lm: 1
    lambda_words: 0
data:
  source: chains
  chains:
    depth: 16
  target: answer
  batch_size: 32
trainer:
  default_root_dir: runs/chains_deep
  max_steps: 2400
  val_check_interval: 200
  check_val_every_n_epoch: null
