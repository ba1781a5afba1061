"""The model runner: everything with tensors between a SchedulerOutput and its ModelRunnerOutput."""
