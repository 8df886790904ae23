"""Statistics of predictions: arrays in, frozen results out. Every one honours event weights."""
