"""What a network is for: its loss, its metric, and how a batch is fed to it."""
