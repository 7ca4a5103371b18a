"""The command line: verbs, Hydra composition and the config check."""
