"""What runs inside a child process. The parent never imports this package."""
