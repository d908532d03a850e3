"""Errors from a type that the default collate doesn't take."""

import dataclasses
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from PIL import Image
from torch import tensor
from torch.utils.data import DataLoader, default_collate

from collatekit import Collate, Stack

from .entry import entry, fails


@entry("found <class 'PIL.Image.Image'>")
def pil_images() -> None:
    """No transform made the image a tensor. Both fixes give uint8, so scale it afterwards."""
    samples = [Image.new("RGB", (4, 2), (10, 20, 30))] * 2
    with fails():
        default_collate(samples)
    batch = default_collate([tensor(np.array(image)).permute(2, 0, 1) for image in samples])
    assert batch[0, :, 0, 0].tolist() == [10, 20, 30]
    # With collatekit
    assert Collate()(samples)[0, :, 0, 0].tolist() == [10, 20, 30]


@entry("found <class 'pathlib.")
def path_field() -> None:
    """Of all that isn't a number, the default passes only strings. Dates fail in the same way."""
    samples = [{"file": Path("a.png")}, {"file": Path("b.png")}]
    with fails():
        default_collate(samples)
    batch = default_collate([{"file": str(sample["file"])} for sample in samples])
    assert batch["file"] == ["a.png", "b.png"]
    # With collatekit
    assert Collate()(samples)["file"] == [Path("a.png"), Path("b.png")]


@entry("found <U")
def string_arrays() -> None:
    """A NumPy array of strings can't become a tensor. Keep it in a list."""
    samples: Any = [np.array(["a", "b"]), np.array(["c", "d"])]
    with fails():
        default_collate(samples)
    [batch] = DataLoader(samples, batch_size=2, collate_fn=list)
    assert batch[1].tolist() == ["c", "d"]
    # With collatekit
    assert Collate()(samples)[1].tolist() == ["c", "d"]


@entry("found object")
def pandas_object_rows() -> None:
    """A row across columns of unlike types is an array of objects. Name the dtype."""
    table = pd.DataFrame({"size": [1.5, 2.5], "flag": [True, False]})
    samples = [table.iloc[i].to_numpy() for i in (0, 1)]
    with fails():
        default_collate(samples)
    assert default_collate([x.astype(np.float32) for x in samples]).tolist() == [[1.5, 1], [2.5, 0]]
    # With collatekit
    assert Stack(torch.float32)(samples).tolist() == [[1.5, 1], [2.5, 0]]


@entry("default_collate: batch must contain tensors, numpy arrays, numbers, dicts or lists")
def dataclass_samples() -> None:
    """The default doesn't look into a dataclass, or a pandas row. Give it dicts."""
    Item = dataclasses.make_dataclass("Item", ["ids", "label"])
    samples = [Item(tensor([1, 2]), 0), Item(tensor([3, 4]), 1)]
    with fails():
        default_collate(samples)
    assert default_collate([vars(sample) for sample in samples])["label"].tolist() == [0, 1]
    # With collatekit
    assert Collate()(samples).label.tolist() == [0, 1]


@entry("KeyError", "with a DataFrame as the dataset")
def dataframe_as_dataset() -> None:
    """A DataFrame is indexed by column, so it is no dataset. Serve its rows."""
    table: Any = pd.DataFrame({"size": [1.5, 2.5]})
    with fails():
        list(DataLoader(table, batch_size=2))
    [batch] = DataLoader(table.to_dict("records"), batch_size=2)
    assert batch["size"].tolist() == [1.5, 2.5]


@entry("input types can't be cast to the desired output type Long")
def mixed_dtypes() -> None:
    """A worker takes the dtype from the first sample. So does `pad_sequence`, which truncates."""
    samples: Any = [tensor([1, 2]), tensor([0.5, 1.5])]
    with fails():
        list(DataLoader(samples, batch_size=2, num_workers=1))
    floats: Any = [sample.float() for sample in samples]  # as __getitem__ should return them
    [batch] = DataLoader(floats, batch_size=2, num_workers=1)
    assert batch.tolist() == [[1, 2], [0.5, 1.5]]
    # With collatekit
    [batch] = DataLoader(samples, batch_size=2, num_workers=1, collate_fn=Collate())
    assert batch.tolist() == [[1, 2], [0.5, 1.5]]


@entry("At least one stride in the given numpy array is negative")
def negative_strides() -> None:
    """The array was flipped, as by `[::-1]` for BGR to RGB. A copy has ordinary strides."""
    samples = [np.arange(3)[::-1]] * 2
    with fails():
        default_collate(samples)
    assert default_collate([sample.copy() for sample in samples])[0].tolist() == [2, 1, 0]
    # With collatekit
    assert Collate()(samples)[0].tolist() == [2, 1, 0]


@entry("given numpy array has byte order different from the native byte order")
def byte_order() -> None:
    """The array is big-endian, as FITS files are. Convert it to a native dtype."""
    samples = [np.array([1, 2], ">f4")] * 2
    with fails():
        default_collate(samples)
    assert default_collate([sample.astype(np.float32) for sample in samples])[0].tolist() == [1, 2]
    # With collatekit
    assert Collate()(samples)[0].tolist() == [1, 2]


@entry("Batches of sparse tensors are not currently supported")
def sparse_tensors() -> None:
    """The default refuses sparse tensors. Those of one shape stack, and stay sparse."""
    samples = [torch.eye(2).to_sparse()] * 3
    with fails():
        default_collate(samples)
    batch = torch.stack(samples)
    assert (batch.is_sparse, batch.shape) == (True, (3, 2, 2))
    # With collatekit
    batch = Collate()(samples)
    assert (batch.is_sparse, batch.shape) == (True, (3, 2, 2))
