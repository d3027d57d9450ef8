"""The actor's side of training (choosing actions, recording steps), and trained policies."""
