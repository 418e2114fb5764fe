"""Parts shared by every report."""
