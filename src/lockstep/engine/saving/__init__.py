"""The run folder, its checkpoints, and the copies of it that go elsewhere."""
