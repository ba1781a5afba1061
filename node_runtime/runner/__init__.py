"""The model runner: everything with tensors between a StepPlan and its StepResult."""

from node_runtime.runner.model_runner import ModelRunner
from node_runtime.runner.pending import PendingStep

__all__ = ["ModelRunner", "PendingStep"]
