"""The release of graphpass."""

VERSION = "0.2.0"
