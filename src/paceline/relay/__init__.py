"""Training from inside users' programs: the `client` acts there, and the `server` learns."""
