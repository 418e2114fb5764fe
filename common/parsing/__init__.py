"""From the words of a command, through Hydra, to checked settings."""
