"""What is saved of one simulator, in the process that has it. Nothing here imports torch."""
