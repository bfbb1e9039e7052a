"""What the stages of retraining share: the plan of a night, the gate, the quarantine and the history."""
