"""What the data show before any model is fitted: dead times, feedback and excitation."""
