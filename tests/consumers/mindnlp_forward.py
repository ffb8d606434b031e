"""Load each folder in MindNLP and run it. `.venv-mindnlp` runs this, for `test_mindnlp.py`.

FOLDER.npz holds the inputs. The logits go to FOLDER.npy, and what the loader said to FOLDER.json.
"""

import json
import sys
from pathlib import Path

import mindspore
import numpy as np


def run(folder):
    # Once mindnlp is imported, `torch` is its imitation, and transformers' classes run on that.
    import mindnlp  # noqa: F401
    import torch
    import transformers

    [name] = json.loads(Path(folder, "config.json").read_text())["architectures"]
    model, loading = getattr(transformers, name).from_pretrained(
        folder, attn_implementation="eager", output_loading_info=True
    )
    inputs = {key: torch.tensor(values) for key, values in np.load(f"{folder}.npz").items()}
    logits = model.eval()(**inputs).logits
    assert isinstance(logits, mindspore.Tensor)
    np.save(f"{folder}.npy", logits.detach().numpy())
    Path(f"{folder}.json").write_text(json.dumps(loading))


if __name__ == "__main__":
    mindspore.set_device("CPU")
    for each in sys.argv[1:]:
        run(each)
