#!/usr/bin/env bash
NODES=2
STEPS=150
MINUTES=120
CHECKS=(
  'mean(train/preference_loss, 131..150) < mean(train/preference_loss, 1..20)'
  'mean(validation/loss, 150..150) < mean(validation/loss, 0..0)'
  'mean(validation/accuracy, 150..150) > 0.55'
)
source "$(dirname "$(realpath "$0")")/../common.sh"
