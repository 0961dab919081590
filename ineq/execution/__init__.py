"""From a `Plan` and tensors to per-sample results, on the model's device."""
