# Our method, its controls and three published methods, on word problems in people's own wording.
flags: --config mawps
arms:
  default: ""
  no_cot: --config no_cot
  pause: --config pause
  explicit_cot: --config explicit_cot
  published: --config published
  coconut: --config coconut
  codi: --config codi
  sim_cot: --config sim_cot
figures: [acc_z2y, acc_chance, acc_result]
