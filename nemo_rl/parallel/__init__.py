"""This private package lays a model and its tokens out over ranks: FSDP, TP, SP, CP and EP."""
