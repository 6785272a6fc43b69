#!/usr/bin/env bash
NODES=1
STEPS=100
MINUTES=120
CHECKS=('median(train/token_mult_prob_error) < 1.1')
TRAINED_MODEL_CHECKS=('mean(train/reward, 81..100) > mean(train/reward, 1..20)')
source "$(dirname "$(realpath "$0")")/../common.sh"
