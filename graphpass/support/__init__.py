"""What any package may build on: threads, quick records and the version."""
