"""Scripts that write tables and pages which are checked in."""
