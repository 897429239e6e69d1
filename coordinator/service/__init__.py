"""The running coordinator, which joins the fleet and its rounds to the broker, the links and the registry."""
