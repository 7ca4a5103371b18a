"""The five setups. Each uses only safetrain's public names, so each is an example to copy."""
