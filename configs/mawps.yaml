# Word problems in people's own wording, with only the answer written. `python -m benchmarks.mawps` makes the folder.
model:
  backbone: distilbert/distilgpt2
  num_slots: 4
  bottleneck: masked
  slot_scale: 16
  learning_rate: 1.0e-3
  lora:
    rank: 32
data:
  source: ./data/mawps
  target: answer
  batch_size: 32
trainer:
  default_root_dir: runs/mawps
  max_steps: 1500
  val_check_interval: 500
  check_val_every_n_epoch: null
