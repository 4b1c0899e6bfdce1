# From the working folder.
load: checkpoints
save: checkpoints
tensorboard_dir: tensorboard
