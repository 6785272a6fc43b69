#!/usr/bin/env bash
NODES=1
STEPS=400
MINUTES=120
CHECKS=('median(train/token_mult_prob_error) < 1.1')
source "$(dirname "$(realpath "$0")")/../common.sh"
