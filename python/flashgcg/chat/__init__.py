"""What a chat model reads and what it says. Importing this package loads neither torch nor transformers."""
