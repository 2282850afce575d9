"""Fine-tunes a pretrained module, cell by cell. VS Code and Jupytext open this file as a notebook.

python examples/fine_tune.py
"""

# %%
import pandas as pd
import timm
import torch
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

import lockstep

train_set = ImageFolder("photos/train")
val_set = ImageFolder("photos/val")
network = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=len(train_set.classes))

# %% The image size, mean and deviation of this pipeline become the model's, for validation and prediction too.
transform = v2.Compose(
    [
        v2.RandomResizedCrop(128, scale=(0.5, 1)),
        v2.RandomHorizontalFlip(),
        v2.ToImage(),
        v2.ToDtype(torch.float32, scale=True),
        v2.Normalize(mean=[0.485, 0.456, 0.406], std=[0.229, 0.224, 0.225]),
    ]
)

# %% pretrained=True says that the module has trained weights, which get a gentler learning rate.
run = lockstep.fit(model=network, pretrained=True, data=train_set, val_data=val_set, transform=transform, epochs=5)

# %%
records = pd.DataFrame(run.metrics)
print(records[records["split"] == "val"][["epoch", "loss", "top1"]])

# %%
classifier = lockstep.load(run, model=network)
for prediction in classifier.predict([val_set[index][0] for index in range(3)]):
    print(f"said {prediction.label} ({prediction.probability:.0%})")
