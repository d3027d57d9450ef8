"""What a run keeps and shows: its folder, logs and console."""
