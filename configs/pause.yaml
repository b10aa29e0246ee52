# A control: as many extra positions, but the same learned vectors for every problem.
model:
  pause: true
  bottleneck: open
  loss:
    lambda_lm: 1
