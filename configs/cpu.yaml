# An overlay for a machine without a GPU: a small backbone, and less to validate.
model:
  backbone: distilbert/distilgpt2
  max_new_tokens: 160
data:
  val_size: 128
