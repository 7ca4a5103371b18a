"""One page for each code, which `safetrain explain` prints."""
