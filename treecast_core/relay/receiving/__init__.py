"""A child's side. `subscriptions` and `patience` decide, `download` acts, and `decoder` works on another thread."""
