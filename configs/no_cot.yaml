# A control: ordinary fine-tuning that writes the answer at once.
model:
  num_slots: 0
  bottleneck: open
data:
  target: answer
