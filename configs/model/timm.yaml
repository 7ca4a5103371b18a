_target_: timm.create_model
model_name: resnet18.a1_in1k
pretrained: false
num_classes: ${if_demo:6,1000}
