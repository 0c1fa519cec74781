"""Camera input: subscriptions, message buffering, and colour-depth synchronization."""
