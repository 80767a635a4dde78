"""Episodes on any model or Gymnasium plant, and the closed loop."""
