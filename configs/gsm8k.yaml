# GSM8K on one GPU. Add `--config cpu` to try it without one.
model:
  backbone: Qwen/Qwen3-1.7B-Base
  num_slots: 16
  bottleneck: masked
data:
  source: openai/gsm8k
trainer:
  accelerator: auto
  default_root_dir: runs/gsm8k
  max_epochs: 5
  val_check_interval: 100
  check_val_every_n_epoch: null
