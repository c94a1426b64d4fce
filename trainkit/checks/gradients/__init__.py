"""Rules about which parameters the gradient reaches."""
