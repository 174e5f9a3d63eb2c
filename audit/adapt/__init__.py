"""LoRA training, which fits a model to infrared images."""
