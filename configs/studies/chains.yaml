# Do the slots reason? Our method, its controls and three published methods, on five operations modulo 7.
flags: --config chains
arms:
  default: ""
  no_cot: --config no_cot
  pause: --config pause
  explicit_cot: --config explicit_cot
  infonce_only: --model.loss.lambda_lm 1 --model.loss.lambda_words 0
  no_infonce: --config no_infonce --model.loss.lambda_lm 1
  global_only: --config global_only --model.loss.lambda_lm 1
  published: --config published
  coconut: --config coconut --model.num_slots 10  # two for each of the five steps
  codi: --config codi
  sim_cot: --config sim_cot
figures: [z_rms]
