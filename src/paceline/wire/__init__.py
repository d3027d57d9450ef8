"""What travels between agents and a server. Only `fragments` and `terms` work without gRPC."""
