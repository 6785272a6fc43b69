#!/usr/bin/env bash
NODES=2
STEPS=300
MINUTES=180
CHECKS=(
  'mean(train/loss, 281..300) < mean(train/loss, 1..20)'
  'mean(validation/accuracy, 300..300) > 0.65'
)
source "$(dirname "$(realpath "$0")")/../common.sh"
