"""`save FOLDER` downloads facebook/dinov2-small; `check ARCHIVE` compares it served and local."""

import sys

import matplotlib.cbook
import numpy as np
import torch
from PIL import Image
from transformers import AutoImageProcessor, AutoModel

import tensorferry

NAME = "facebook/dinov2-small"

processor = AutoImageProcessor.from_pretrained(NAME)
model = AutoModel.from_pretrained(NAME).eval()

if sys.argv[1] == "save":
    processor.save_pretrained(sys.argv[2])
    model.save_pretrained(sys.argv[2])
    sys.exit()

# The US Navy's portrait of Grace Hopper, in the public domain, which Matplotlib ships.
photograph = Image.open(matplotlib.cbook.get_sample_data("grace_hopper.jpg", asfileobj=False))
with tensorferry.serve(sys.argv[2]) as server, server.client() as client:
    served = client.predict("dinov2", np.asarray(photograph))

with torch.inference_mode():
    local = dict(model(**processor(photograph, return_tensors="pt")))
# The server may be on a GPU, whose arithmetic differs in the last digits.
tolerance = 1e-2 if torch.cuda.is_available() else 1e-5
torch.testing.assert_close(served, local, rtol=tolerance, atol=tolerance)
for name, tensor in served.items():
    difference = (tensor - local[name]).abs().max()
    print(f"{name} {list(tensor.shape)}: largest difference from in process {difference:g}")
