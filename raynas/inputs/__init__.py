"""What a run works on: its data, task and space, read and checked before anything long begins."""
