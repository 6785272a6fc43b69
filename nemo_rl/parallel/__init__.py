"""Laying a model and its tokens out over ranks. Private."""
