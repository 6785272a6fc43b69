#!/usr/bin/env bash
NODES=8
STEPS=50
MINUTES=240
CHECKS=('mean(train/loss, 41..50) < mean(train/loss, 1..10)')
source "$(dirname "$(realpath "$0")")/../common.sh"
