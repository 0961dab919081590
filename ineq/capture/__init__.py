"""Run the model and f once, in isolation or in the user's own graph."""
