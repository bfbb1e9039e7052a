"""What several stages need to know: what a run inherits, and whether its work is already done."""
