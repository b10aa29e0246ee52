# A control: ordinary fine-tuning that writes the steps, then the answer.
model:
  num_slots: 0
  bottleneck: open
  loss:
    lambda_lm: 1
data:
  target: solution
