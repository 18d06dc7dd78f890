"""What a client may ask for. docs/serving.md states these, and tests compare the two."""

BODY_BYTES = 16 << 20
SAMPLES = 128  # For one prompt.
CHOICES = 2048  # In one request: its prompts times their samples.
QUEUE = 4096  # The unfinished choices of all requests.
STOPS = 64
STOP_CHARACTERS = 1024
SCHEMA_CHARACTERS = 1 << 18  # Also for a grammar, a regular expression, or all tools together.
ALTERNATIVES = 20
# Echoed tokens and log-probabilities in one answer. Each takes about 200 bytes while it is built.
ENTRIES = 1 << 22
TOKENS = 1 << 20  # For /tokenize and /detokenize.
