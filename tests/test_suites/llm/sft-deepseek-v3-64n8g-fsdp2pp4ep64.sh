#!/usr/bin/env bash
NODES=64
STEPS=100
MINUTES=240
CHECKS=('mean(train/loss, 91..100) < mean(train/loss, 1..10)')
source "$(dirname "$(realpath "$0")")/../common.sh"
