"""From sheets and folders to labelled films."""
