"""From a stored run to numbers and a decision. Nothing here loads a model."""
