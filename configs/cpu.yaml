# An overlay for a machine without a GPU: a small backbone, and shorter answers.
model:
  backbone: distilbert/distilgpt2
  max_new_tokens: 160
