"""The HTTP server: OpenAI's API, and a page to try the model."""
