"""The commands: their arguments, and what each calls and prints."""
