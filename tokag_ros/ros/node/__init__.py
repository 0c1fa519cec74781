"""The lifecycle node, with its parameters, services, action and output topics."""
