"""Speed and memory targets, as ratios to peers that are measured in the same run."""
