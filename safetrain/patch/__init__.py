"""From a finding to a verified source change."""
