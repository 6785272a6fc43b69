#!/usr/bin/env bash
NODES=16
STEPS=1000
MINUTES=240
CHECKS=(
  'mean(train/loss, 901..1000) < mean(train/loss, 1..100)'
  'max(train/skipped_updates) < 1'
)
TRAINED_MODEL_CHECKS=('max(train/expert_load/idle_share, 901..1000) < 0.01')
source "$(dirname "$(realpath "$0")")/../common.sh"
