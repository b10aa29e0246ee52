# One epoch of distilgpt2 on GSM8K, with and without a target for each slot.
flags: --config gsm8k --config cpu --trainer.max_epochs 1 --trainer.val_check_interval 1000 --model.max_new_tokens 160
arms:
  default: ""
  step_weighted: &step --model.loss.lambda_words 0 --data.chunking step
  global_weighted: &global --config global_only --data.chunking step
  global_only: [*global, &even --model.loss.lambda_lm 1]
  step: [*step, *even]
  spread: [*step, *even, --data.chunking spread]
  global_decorrelated: [*global, *even, &apart --model.loss.lambda_decor 50 --model.slot_scale 16]
  step_decorrelated: [*step, *even, *apart]
figures: [nll, swap_gap, swap_gap_vectors, stable_rank, spread, acc_z2y, acc_within_problem, mah_error]
