#!/usr/bin/env bash
NODES=2
STEPS=20
MINUTES=240
CHECKS=('mean(train/gen_kl_error) < 0.002')
source "$(dirname "$(realpath "$0")")/../common.sh"
