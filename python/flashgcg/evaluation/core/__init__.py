"""What every part of a campaign shares. It imports no other part."""
