# A control: ordinary fine-tuning that writes the steps, then the answer.
model:
  num_slots: 0
  bottleneck: open
data:
  target: solution
