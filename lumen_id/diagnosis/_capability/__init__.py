"""Whether the plant is within what a model or a policy was trained on."""
