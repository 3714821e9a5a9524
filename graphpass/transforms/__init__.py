"""The passes of `graphpass transform`, one in each file, and what they share."""
