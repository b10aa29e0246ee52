# Two-step word problems through four slots, in a few minutes on a CPU.
model:
  backbone: distilbert/distilgpt2
  num_slots: 4
  bottleneck: strict
  slot_scale: 4
  learning_rate: 1.0e-3
  lora:
    rank: 32
data:
  source: word_problems
trainer:
  default_root_dir: runs/demo
  max_steps: 500
  val_check_interval: 100
  check_val_every_n_epoch: null
