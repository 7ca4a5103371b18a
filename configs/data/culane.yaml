_target_: safetrain.recipes.culane.data.CULaneData
root: null
batch_size: ???  # for each process
num_workers: ${if_demo:0,8}
seed: ${seed}
image_size: [288, 800]  # height, width
rotation: 3.0  # degrees each way
predict_path: null  # an image or a folder of images for `predict`; null takes the test set
