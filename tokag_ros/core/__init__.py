"""Settings, errors, and the request, observation and result types that all layers share."""
