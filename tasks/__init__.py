"""The stages, the runners that call them, and the reports that tell of them."""
