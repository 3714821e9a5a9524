"""Files to the IR and back."""
