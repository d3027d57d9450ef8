"""Taking uploads in: storing them on disk, and queueing their steps for the learner."""
