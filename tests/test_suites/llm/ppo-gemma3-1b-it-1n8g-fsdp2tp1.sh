#!/usr/bin/env bash
NODES=1
STEPS=200
MINUTES=180
CHECKS=(
  'median(train/token_mult_prob_error) < 1.1'
  'mean(train/reward, 181..200) > mean(train/reward, 1..20)'
)
TRAINED_MODEL_CHECKS=('mean(train/explained_variance, 181..200) > 0')
source "$(dirname "$(realpath "$0")")/../common.sh"
