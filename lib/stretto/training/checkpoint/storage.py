"""Writes and reads boxes through `torch.distributed.checkpoint`.

Its own index, `.metadata`, is a pickle, which could run code. That file is left for PyTorch's tools; reading
goes by a JSON index instead, and the tensors through `torch.load(weights_only=True)`.
"""

import warnings
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch.distributed.checkpoint as dcp
from torch import Size, Tensor
from torch.distributed import ProcessGroup
from torch.distributed.checkpoint.metadata import MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItemType
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list
from torch.futures import Future

from stretto.training.checkpoint.boxes import Box

# For each key: "shape", "dtype", and "chunks" of "offsets", "sizes", "file", "start" and "bytes".
type Index = dict[str, dict[str, Any]]

ADAM = "adam_"  # in the names of the files that hold optimizer state


def is_optimizer_state(key: str) -> bool:
    return key.startswith(("exp_avg/", "exp_avg_sq/"))


def files_of(index: Index) -> list[str]:
    """The weights' files, and then the optimizer's larger ones, so that every nth of them is a fair share."""
    files = {chunk["file"] for entry in index.values() for chunk in entry["chunks"]}
    return sorted(files, key=lambda name: (ADAM in name, name))


def write(folder: Path, boxes: list[Box], group: ProcessGroup | None) -> Index:
    """Write every rank's host boxes. A rank's OSError is raised on all of them."""
    warnings.filterwarnings("ignore", "torch.distributed is disabled")
    # Copying ahead is for tensors on a GPU, and would open a context on the first card from this thread.
    writer = _Writer(folder, per_thread_copy_ahead=0)
    try:
        metadata = dcp.save(
            {}, storage_writer=writer, planner=_SavePlanner(boxes), process_group=group, no_dist=group is None
        )
    except dcp.CheckpointException as failure:
        raise next(iter(failure.failures.values()))[0] from None
    return _index(metadata)


def read(folder: Path, index: Index, boxes: list[Box]) -> None:
    """Fill the boxes from whichever chunks overlap them. Each rank reads by itself."""
    items, places = [], {}
    for number, box in enumerate(boxes):
        entry = index[box.key]
        chunks = [dcp.ChunkStorageMetadata(Size(c["offsets"]), Size(c["sizes"])) for c in entry["chunks"]]
        stored = dcp.TensorStorageMetadata(TensorProperties(), Size(entry["shape"]), chunks)
        # Boxes go by their number, because one rank can hold two of a key.
        items += create_read_items_for_chunk_list(str(number), stored, [_chunk(box)])
        for c in entry["chunks"]:
            places[MetadataIndex(str(number), c["offsets"])] = _Place(c["file"], c["start"], c["bytes"])
    reader = dcp.FileSystemReader(folder)
    reader.set_up_storage_reader(dcp.Metadata({}, storage_data=places), is_coordinator=True)
    reader.read_data(dcp.LoadPlan(items), _LoadPlanner(boxes)).wait()


@dataclass
class _Place:
    """Where a chunk is, in the terms of `FileSystemReader`."""

    relative_path: str
    offset: int
    length: int
    transform_descriptors: None = None


class _Writer(dcp.FileSystemWriter):
    def write_data(self, plan: dcp.SavePlan, planner: dcp.SavePlanner) -> Any:
        """A rank's optimizer state gets a file of its own, so that the weights can be checked without it."""
        written: Future[list[Any]] = Future()
        results = []
        for suffix, optimizer in (("", False), (ADAM, True)):
            if items := [item for item in plan.items if is_optimizer_state(item.index.fqn) == optimizer]:
                place = replace(plan.storage_data, prefix=plan.storage_data.prefix + suffix)
                results += self._write_file(replace(plan, items=items, storage_data=place), planner)
        written.set_result(results)
        return written

    def _write_file(self, plan: dcp.SavePlan, planner: dcp.SavePlanner) -> list[Any]:
        try:
            return super().write_data(plan, planner).wait()
        except RuntimeError as error:
            # After a failed write `torch.save` still tries to close its archive, and reports only that.
            raise error.__context__ if isinstance(error.__context__, OSError) else error from None

    def finish(self, metadata: dcp.Metadata, results: list[list[Any]]) -> None:
        # torch 2.11 notes where the chunks lie only in a copy of the metadata.
        metadata.storage_data = {item.index: item.storage_data for items in results for item in items}
        super().finish(metadata, results)


class _SavePlanner(dcp.DefaultSavePlanner):
    """The default's global plan checks that the ranks' boxes tile each tensor."""

    def __init__(self, boxes: list[Box]) -> None:
        super().__init__(flatten_state_dict=False)
        self.boxes = {MetadataIndex(box.key, box.offsets): box for box in boxes}

    def create_local_plan(self) -> dcp.SavePlan:
        items = []
        for index, box in self.boxes.items():
            data = TensorWriteData(_chunk(box), TensorProperties(box.values.dtype), Size(box.shape))
            items.append(dcp.WriteItem(index, WriteItemType.SHARD, tensor_data=data))
        return dcp.SavePlan(items)

    def lookup_object(self, index: MetadataIndex) -> Tensor:
        return self.boxes[index].values


class _LoadPlanner(dcp.DefaultLoadPlanner):
    def __init__(self, boxes: list[Box]) -> None:
        super().__init__()
        self.boxes = boxes

    def lookup_tensor(self, index: MetadataIndex) -> Tensor:
        return self.boxes[int(index.fqn)].values


def _chunk(box: Box) -> dcp.ChunkStorageMetadata:
    return dcp.ChunkStorageMetadata(Size(box.offsets), box.values.shape)


def _index(metadata: dcp.Metadata) -> Index:
    index: Index = {}
    for key, tensor in sorted(metadata.state_dict_metadata.items()):
        assert isinstance(tensor, dcp.TensorStorageMetadata)
        dtype = str(tensor.properties.dtype).removeprefix("torch.")
        index[key] = {"shape": list(tensor.size), "dtype": dtype, "chunks": []}
        for chunk in tensor.chunks:
            place = metadata.storage_data[MetadataIndex(key, chunk.offsets)]
            where = {"file": place.relative_path, "start": place.offset, "bytes": place.length}
            index[key]["chunks"].append({"offsets": list(chunk.offsets), "sizes": list(chunk.sizes), **where})
    return index
