"""What a training script calls: a recorded update, an evaluation, and the objects of a checkpoint."""
