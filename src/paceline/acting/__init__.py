"""The half that acts: deciding, recording, and trained policies."""
