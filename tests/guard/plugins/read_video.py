"""qwen-vl-utils decodes with a function that newer versions of torchvision no longer have. PyAV takes its place."""

import av
import torch
import torchvision.io


def read_video(path, **_):
    with av.open(path) as file:
        frames = [torch.from_numpy(frame.to_ndarray(format="rgb24")) for frame in file.decode(video=0)]
        return torch.stack(frames).permute(0, 3, 1, 2), None, {"video_fps": float(file.streams.video[0].average_rate)}


torchvision.io.read_video = read_video
