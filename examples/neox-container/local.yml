# From the working folder.
load: neox
save: neox
tensorboard_dir: neox/tensorboard
