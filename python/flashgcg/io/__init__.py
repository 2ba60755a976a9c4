"""Users' files: reading them within limits, and writing ours safely. Imports only `errors`."""
