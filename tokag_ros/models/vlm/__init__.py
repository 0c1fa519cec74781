"""The VLM inference engine, which returns each answer token's attention to the image."""
