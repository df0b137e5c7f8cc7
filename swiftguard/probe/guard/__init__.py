"""The guard inside the step: heavy batches are split, and a step that runs out of memory is done again."""
