"""Moving weights from policy workers to generation engines. Private."""
