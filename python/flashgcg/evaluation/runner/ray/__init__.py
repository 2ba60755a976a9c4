"""Workers on Ray. This file imports nothing, since a worker sets its threads before torch loads."""
