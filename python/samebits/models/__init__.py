"""What a model is made of, and how it is read. The decoder and the integrations build on this."""
