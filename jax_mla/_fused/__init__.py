"""The steps between a layer's products and its attention, in one kernel."""
