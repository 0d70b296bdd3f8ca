"""Lessons as files, and the kernel that runs them. The book is built by the checkout's `tools/`."""
