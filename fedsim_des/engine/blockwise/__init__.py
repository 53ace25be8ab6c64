"""What turns one gradient into whole jobs and scores, for the reference and most accelerators alike."""
