#!/usr/bin/env bash
NODES=1
STEPS=100
MINUTES=90
CHECKS=(
  'mean(train/loss, 81..100) < mean(train/loss, 1..20)'
  'mean(validation/loss, 100..100) < mean(validation/loss, 0..0)'
  'median(train/token_mult_prob_error) < 1.1'
)
source "$(dirname "$(realpath "$0")")/../common.sh"
