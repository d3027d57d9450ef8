"""The messages between agents and a server. Only `protocol` works without the relay extra."""
