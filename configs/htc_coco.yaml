# Hybrid Task Cascade with ResNet-50 on COCO (mmdetection's htc_r50_fpn_1x_coco)
defaults:
  - base
  - data: coco
  - model: htc
  - optimizer: sgd
  - _self_

task:
  _target_: safetrain.recipes.htc.task.InstanceSegmentation
  network: ${model}
  optimizer: ${optimizer}
  pretrained: ${if_demo:random,ResNet50_Weights.IMAGENET1K_V1}
  schedule:
    _target_: safetrain.recipes.schedule.WarmupDecay
    warmup_steps: ${if_demo:30,500}
    decay_epochs: [8, 11]
    virtual_epochs: ${if_demo:12,null}

model:
  backbone:
    _target_: safetrain.recipes.htc.resnet.ResNet
    width: ${if_demo:12,64}
    depths: ${if_demo:[1,1,1,1],[3,4,6,3]}
    frozen: ${if_demo:false,true}

data:
  batch_size: 2
  train_long_side: ${if_demo:128,1333}
  train_short_sides: ${if_demo:[96,96],[800,800]}
  test_size: ${if_demo:[128,96],[1333,800]}

optimizer:
  lr: ${if_demo:0.01,0.02}  # published for 16 images in a step
  weight_decay: 1e-4

trainer:
  max_epochs: ${if_demo:-1,12}
  max_steps: ${if_demo:200,-1}
