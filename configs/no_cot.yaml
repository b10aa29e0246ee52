# A control: ordinary fine-tuning that writes the answer at once.
model:
  num_slots: 0
  bottleneck: open
  loss:
    lambda_lm: 1
data:
  target: answer
