"""What the user is told: errors, the wording of names and counts, and progress."""
