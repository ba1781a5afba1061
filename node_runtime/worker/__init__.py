"""The model runner: everything with tensors between a StepPlan and its StepResult."""

from node_runtime.worker.model_runner import ModelRunner
from node_runtime.worker.pending import PendingStep

__all__ = ["ModelRunner", "PendingStep"]
