_target_: safetrain.recipes.htc.data.CocoData
root: null
batch_size: ???  # for each process
eval_batch_size: 1  # as published; in a larger batch an image's padding, and so its result, depends on the others
num_workers: ${if_demo:0,4}
seed: ${seed}
train_long_side: ???
train_short_sides: ???  # [lowest, highest]; each image draws its own
test_size: ???  # [long side, short side]
test_augmentation: false  # true averages over augmentation_sizes, each also flipped
augmentation_sizes: ${if_demo:[[128,96],[150,112]],[[1600,1000],[1600,1400],[1800,1200],[1800,1600]]}
stuff_maps: ${model.semantic}
predict_path: null  # an image or a folder of images for `predict`; null takes the validation set
