"""The extended Kalman filter, with its validation gate and its bank of fault hypotheses."""
