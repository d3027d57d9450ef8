"""The ports that clients call, and the answer to each call."""
