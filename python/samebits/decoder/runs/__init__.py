"""Runs from a file of prompts to a file of results, which anyone with the model can verify. See docs/runs.md."""
