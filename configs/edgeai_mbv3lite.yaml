# MobileNetV3Lite on ImageNet (TI edgeai-torchvision)
defaults:
  - base
  - data: imagenet
  - optimizer: sgd
  - _self_
  - model: mbv3lite_large

task:
  _target_: safetrain.recipes.imagenet.task.Classification
  network: ${model}
  optimizer: ${optimizer}
  schedule:
    _target_: safetrain.recipes.edgeai_mbv3lite.schedule.WarmupCosine
    per_epoch: ${if_demo:false,true}

data:
  _target_: safetrain.recipes.edgeai_mbv3lite.data.EdgeAIData
  on_device: false  # true decodes and augments training images on the GPU, not in the workers
  batch_size: ${if_demo:32,512}
  augmentation:
    _target_: safetrain.recipes.edgeai_mbv3lite.augmentation.Augmentation
    auto_augment: false
    erasing: 0.0

optimizer:
  lr: ${if_demo:0.05,0.1}
  weight_decay: 4e-5

trainer:
  max_epochs: ${if_demo:-1,150}
  max_steps: ${if_demo:220,-1}
