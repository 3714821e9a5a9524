"""The user's own data, read a batch at a time for one signature. `formats` is the way in."""
