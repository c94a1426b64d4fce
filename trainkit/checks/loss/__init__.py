"""Rules about what enters the loss, and how its terms are put together."""
