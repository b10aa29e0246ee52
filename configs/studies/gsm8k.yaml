# One epoch of distilgpt2 on GSM8K, with and without a target for each slot.
flags: >-
  --config gsm8k --config cpu --trainer.max_epochs 1 --trainer.val_check_interval 1000 --model.max_new_tokens 160
  --model.loss.lambda_words 0 --data.chunking step
arms:
  default: --model.loss.lambda_words 5 --data.chunking result
  step_weighted: ""
  global_weighted: --config global_only
  global_only: --config global_only --model.loss.lambda_lm 1
  step: --model.loss.lambda_lm 1
  spread: --data.chunking spread --model.loss.lambda_lm 1
  global_decorrelated: >-
    --config global_only --model.loss.lambda_lm 1 --model.loss.lambda_decor 50 --model.slot_scale 16
  step_decorrelated: --model.loss.lambda_lm 1 --model.loss.lambda_decor 50 --model.slot_scale 16
figures: [nll, swap_gap, swap_gap_vectors, stable_rank, spread, acc_z2y, acc_within_problem, mah_error]
