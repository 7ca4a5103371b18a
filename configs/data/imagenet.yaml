_target_: safetrain.recipes.imagenet.data.ImageNetData
root: null
batch_size: ???  # for each process
num_workers: ${if_demo:0,12}
seed: ${seed}
image_size: ${if_demo:64,224}
eval_resize: ${if_demo:73,256}
interpolation: bilinear
class_index: null  # a JSON file from folder name to label; null numbers the sorted folders
predict_path: null  # an image or a folder of images for `predict`; null takes the validation set
