# An overlay for all the GPUs of a machine. `data.batch_size` is for each of them.
trainer:
  strategy: ddp
  devices: auto
