"""Learning from stored data, or from a teacher."""
