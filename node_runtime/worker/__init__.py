"""The model runner: everything with tensors between a StepPlan and its StepResult."""
