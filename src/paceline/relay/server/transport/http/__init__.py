"""HTTP with JSON: decisions by id, the status page and Prometheus metrics."""
