"""GraphDefs as the patterns see them."""
