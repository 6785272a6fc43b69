"""What mixture-of-experts models add: router replay, the auxiliary loss and load counts."""
