"""From a campaign file to its loaded parts."""
