"""Other people's programs as a collector. Only `options` and `ledger` work without gRPC."""
