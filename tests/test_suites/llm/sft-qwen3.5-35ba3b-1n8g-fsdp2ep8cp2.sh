#!/usr/bin/env bash
NODES=1
STEPS=200
MINUTES=120
CHECKS=(
  'mean(train/loss, 181..200) < mean(train/loss, 1..20)'
  'mean(validation/val_loss, 200..200) < mean(validation/val_loss, 0..0)'
)
source "$(dirname "$(realpath "$0")")/../common.sh"
