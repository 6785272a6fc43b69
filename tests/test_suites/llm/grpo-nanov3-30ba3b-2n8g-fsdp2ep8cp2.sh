#!/usr/bin/env bash
NODES=2
STEPS=10
MINUTES=120
CHECKS=('max(train/gen_kl_error) < 0.02')
source "$(dirname "$(realpath "$0")")/../common.sh"
