#!/usr/bin/env bash
NODES=16
STEPS=20
MINUTES=240
CHECKS=('median(train/token_mult_prob_error) < 1.1')
source "$(dirname "$(realpath "$0")")/../common.sh"
