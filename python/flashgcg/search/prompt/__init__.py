"""From a conversation's text to token ids, and from a reply back to a match."""
