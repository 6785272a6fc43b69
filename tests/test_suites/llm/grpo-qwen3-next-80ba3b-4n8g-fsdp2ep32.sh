#!/usr/bin/env bash
NODES=4
STEPS=20
MINUTES=240
CHECKS=('mean(train/gen_kl_error) < 0.002')
TRAINED_MODEL_CHECKS=('max(train/reward) > 0.5')
source "$(dirname "$(realpath "$0")")/../common.sh"
