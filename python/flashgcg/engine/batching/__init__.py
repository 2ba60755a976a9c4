"""How large a pass is, who shares it, and how a GPU replays it."""
