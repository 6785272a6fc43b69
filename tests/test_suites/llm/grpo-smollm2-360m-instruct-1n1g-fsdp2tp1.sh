#!/usr/bin/env bash
NODES=1
STEPS=40
MINUTES=30
CHECKS=(
  'median(train/token_mult_prob_error) < 1.1'
  'mean(train/reward, 31..40) > mean(train/reward, 1..10)'
)
TRAINED_MODEL_CHECKS=('mean(train/reward, 21..40) > 0.09')
source "$(dirname "$(realpath "$0")")/../common.sh"
